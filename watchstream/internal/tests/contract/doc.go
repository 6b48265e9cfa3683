// Package contract has no code. Its tests state what callers of a Watcher rely on,
// and check it from outside against real servers.
//
// The tests named Keep run on the stock client too, which shows that they describe
// what callers really get. With the build tag interop, they and the other tests that
// use eachTarget also run against etcd 3.4, etcd 3.5 and kine.
package contract
