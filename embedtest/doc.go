// Package embedtest runs real etcd clusters inside the test process and breaks
// them on request.
//
// [Start] gives a test a cluster on free loopback ports and removes it
// afterwards; [New] does the same for programs. A [Cluster] hands out etcd's
// stock clients, over TCP or in-process. Faults are plain verbs:
//
//   - a [Member] stops, restarts, is partitioned from its peers or lags them;
//   - a [Link] between a client and a member delays, throttles, drops,
//     black-holes or freezes connections;
//   - the [Cluster] compacts, is restored from a snapshot or is replaced.
//
// Everything is safe for concurrent use, and any number of clusters may run at
// once. Only [Cluster.Watchers] is shared between them.
//
// Package history checks what watches delivered while all this went on.
package embedtest
