// Package watchstream is a replacement for etcd's clientv3.Watcher that never hangs.
//
//	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: endpoints})
//
// For a client that is built elsewhere, see [New].
//
// # Guarantees
//
// A watch delivers every event once and in order, or ends with an error that says why. Its channel
// closes without an error only when its context ends or the Watcher is closed. Other watches cannot
// stop it, even if a hundred thousand are cancelled at once or some are never read.
//
// A watch heals itself. It resumes after a broken connection, leaves an endpoint that
// has gone silent or lost its cluster, and outlives the auth token that it began
// with. If the cluster is rolled back or replaced, it ends with [ErrClusterChanged].
//
// # Slow consumers
//
// Responses that a watch's consumer has yet to read are its backlog. When all backlogs together pass
// the budget (see [WithBacklogBudget]), the watches with the largest are paused. Once its backlog has
// been read, or sooner if the budget has room, a paused watch continues from where it stopped. If that
// revision has been compacted by then, it ends with rpctypes.ErrCompacted.
//
// To find a watch that nobody reads, see [Watcher.Watches] and package inspect.
//
// # Ownership
//
// Every watch gets its own WatchResponse, Header, Events slice, Event and KeyValue, and its own
// bytes of keys and values. It may edit and keep them all.
package watchstream
