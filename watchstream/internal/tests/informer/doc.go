// Package informer holds the tests of package informer that need etcd. They
// are not beside it because go mod tidy, in a program that imports informer,
// would follow them and add etcd's server to its go.sum.
package informer
