// Package discovery holds the tests of package discovery that need etcd. They are apart from
// it so that a program that imports discovery does not get etcd's server in its go.sum.
package discovery
