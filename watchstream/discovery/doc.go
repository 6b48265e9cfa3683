// Package discovery lets gRPC clients find their backends in etcd, and lets
// backends announce themselves there.
//
// [NewBuilder] replaces the function of that name in etcd's naming/resolver.
// etcd's resolver stops for good when its watch fails, as after a compaction,
// and goes on sending calls to the backends that it last saw. This one lists
// the records again.
//
// [Register] keeps a backend's record in etcd for as long as the backend runs.
//
// Both use the records of etcd's naming/endpoints, so either works with etcd's
// own packages on the other side.
package discovery
