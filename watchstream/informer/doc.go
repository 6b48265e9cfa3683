// Package informer keeps a local copy of an etcd prefix, and tells subscribers
// how it changes.
//
// An [Informer] lists the prefix at one revision and watches from there. A
// [Typed] informer also decodes the values and indexes them. [Informer.Status]
// says whether either is still being kept up to date.
//
// # Guarantees
//
//   - A [Snapshot] is immutable, and equals what etcd held at its revision. It
//     never holds half a transaction or half a list. Holding one blocks nothing.
//   - Objects and indexes are part of a [TypedSnapshot], so they always agree.
//   - A read has every write that finished before it began, even if the watch is
//     on a lagging member, unless the caller passes [Stale]. Concurrent reads
//     share their requests to etcd.
//   - A subscriber gets the current keys and then each change in order.
//     Replaying them gives the snapshot. A resync never revives a deleted key.
//   - A slow subscriber delays nobody. If too much waits for it, it gets the
//     difference between what it last saw and the present instead.
//   - After a compaction or a rollback the informer lists again, with backoff,
//     and subscribers get exactly the difference.
//
// These hold with watchstream's Watcher and with etcd's own, on a namespaced
// client and through grpc-proxy. There is one exception. A cluster that is
// restored from a backup under its old id may pass the informer's revision
// before the informer has noticed the rollback. To rule that out, restore with
// etcdutl's --bump-revision and --mark-compacted.
package informer
