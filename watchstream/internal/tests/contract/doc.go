// Package contract has no code. Its tests state what callers of a Watcher rely on,
// and check it from outside against real servers.
//
// They run in virtual time, each case in a synctest bubble with a cluster of its own. Only load,
// Unix sockets and servers in other processes need real time. A test's name says where it runs:
//
//   - TestKeep runs on the stock client too, which shows that it describes what callers really get.
//   - TestKeep, TestOnAnyServer and TestLoadOnAnyServer run on every kind of server. With the build
//     tag interop those are etcd 3.4, etcd 3.5 and kine. With WATCHPROXY=1, our proxy is in front.
//   - TestLong takes the race detector over a second, so make test runs it without.
//   - TestLoad is what -short leaves out.
//   - TestSoak runs only if SOAK is set.
package contract
