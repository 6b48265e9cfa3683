// Package api tests the packages watchstream, metrics and inspect against real etcd.
//
// The tests are here, and not beside those packages, because "go mod tidy" follows the tests
// of every package that a program imports, and would add etcd's server to its go.sum.
package api
