// Package watchstream is a replacement for etcd's clientv3.Watcher that cannot be wedged.
//
//	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: endpoints})
//
// For a client that is built elsewhere, see [New].
//
// # Guarantees
//
// A watch delivers every event once and in order, or ends with an error that says
// why. Its channel closes without an error only when its context ends or the Watcher
// is closed. Nothing that other watches do, being cancelled by the hundred thousand
// or never being read, can stop it.
//
// A watch heals itself. It resumes after a broken connection, leaves an endpoint that
// has gone silent or lost its cluster, and outlives the auth token that it began
// with. If the cluster is rolled back or replaced, it ends with [ErrClusterChanged].
//
// # Slow consumers
//
// Responses that are not read wait in a backlog. Once all backlogs together pass the
// budget (see [WithBacklogBudget]), the largest are paused and later continue from
// where they stopped. If that revision has been compacted by then, the watch delivers
// its backlog and ends with rpctypes.ErrCompacted.
//
// # Ownership
//
// Every watch gets its own WatchResponse, Header, Events slice, Event and KeyValue,
// which it may edit and keep. The bytes of keys and values may be shared with identical
// watches, and must not be written to: see [WithoutSharing].
package watchstream
