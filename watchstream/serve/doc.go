// Package serve offers a [watchstream.Watcher] to etcd clients that cannot import it.
//
// A [Server] is etcd's Watch service, for a gateway to register on its own gRPC server. A [Proxy]
// is a whole gRPC server, which passes every other call on to etcd. The command watchproxy runs one.
//
// # Guarantees
//
// The Server speaks the Watch protocol as etcd does, and loses, repeats and reorders nothing.
// It never stops reading a stream, so it cannot be part of the deadlock of etcd's own client.
// Watches of all clients share watchers on etcd, if they come with the same token.
//
// A client that does not read has its watches paused, and they go on from where they stopped
// when it reads again. It delays no other.
//
// # Permissions
//
// A client's token goes to etcd, which checks every watch. If the Watcher's own client has a
// password or a certificate that names a user, clients of a Server have that user's permissions.
package serve
