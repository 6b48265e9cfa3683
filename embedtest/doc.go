// Package embedtest runs real etcd clusters inside the test process and breaks
// them on request.
//
// [Start] gives a test a cluster on free loopback ports and removes it
// afterwards; [New] does the same for programs. A [Cluster] hands out etcd's
// stock clients, over TCP or in-process. Faults are plain verbs:
//
//   - a [Member] stops, restarts, is partitioned from its peers, lags them or
//     has its store held as by a defragmentation;
//   - a [Link] between a client and a member delays, throttles, drops,
//     black-holes or freezes connections;
//   - the [Cluster] compacts, is restored from a snapshot or is replaced.
//
// Package history checks what watches delivered while all this went on.
//
// # Virtual time
//
// Called inside [testing/synctest.Test], Start runs the cluster in that bubble, on a
// network in memory. A ten-minute outage then takes about a second of plain go test:
//
//	synctest.Test(t, func(t *testing.T) {
//		cluster := embedtest.Start(t)
//		watch := cluster.Client().Watch(t.Context(), "config")
//		cluster.Member(0).Stop()
//		time.Sleep(10 * time.Minute)
//		// Restart the member, write, and read from watch.
//	})
//
// Make your own clients from [Cluster.ClientConfig], and your own servers with
// [Listen] and [Dial]. The clock stands still while a goroutine waits for a real
// socket, a pipe or a mutex. Virtual time needs etcd 3.6 or 3.7, because it reaches
// into etcd's private fields.
//
// # Concurrency
//
// Everything is safe for concurrent use, and any number of clusters may run at
// once. Only [Cluster.Watchers] is shared between them.
package embedtest
