// Package keyed tests the packages keyed and merge against a real etcd. Beside
// those packages, the tests would bring etcd's server into users' go.sum files.
package keyed
