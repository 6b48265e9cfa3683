// Package informer keeps a local copy of an etcd prefix that is always a true
// state of etcd.
//
// An [Informer] lists the prefix in pages pinned to one revision and watches
// from there. One goroutine, the owner, applies every change and emits every
// notification, so there is no second store that could disagree with the first.
//
// # Guarantees
//
//   - A [Snapshot] is immutable and equals etcd's own read at its revision. It
//     never holds half a transaction or half a list. Readers never block the
//     owner.
//   - A read reflects every write that finished before it began, even if the
//     watch is on a lagging member, unless the caller passes [Stale].
//     Concurrent reads share their round trips.
//   - A subscriber gets the current state and then each change in order.
//     Replaying them gives the snapshot. A resync never revives a deleted key.
//   - A slow subscriber delays nobody. When its backlog is full, it gets the
//     difference between what it last saw and the present instead.
//   - After compaction or a rollback the informer lists again, with backoff,
//     and emits exactly the difference.
//
// These hold with watchstream's Watcher and with etcd's own, on a namespaced
// client and through grpc-proxy. The one exception is a cluster restored under
// its old id that passes the informer's revision before anything notices the
// rollback: restore with etcdutl's --bump-revision and --mark-compacted.
package informer
