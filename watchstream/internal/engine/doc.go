// Package engine is the state machine behind a Watcher: it decides what is asked of etcd, and who gets
// each event. It has no goroutines, I/O or clock. Calls, responses and elapsed time go in, and requests
// and deliveries come out.
//
// # The model
//
// A [Subscriber] is one Watch call, and its [Sink] takes its responses. A feed is a range and the
// subscribers that want it. A source is one watcher on etcd, on one [Stream], that supplies a feed.
// Each of the three has a cursor: the revision up to which it has every event that it needs.
//
// A feed normally has one source. It has two while it moves or has a standby, and none while it is
// paused or is part of a shared prefix. A source starts at or below its feed's cursor, and the feed
// drops what is at or below that cursor. So it does not matter which source brings an event first.
//
// A source is synced once it has fetched all history up to its creation. A refill is the feed of a paused
// subscriber that goes on. A probe is a create request that every server refuses, sent for the sake of
// the answer: that shows that the stream works, and has the store's revision. An era is the time between
// two restores of the cluster.
//
// # How an event reaches a sink
//
// [Stream.Receive] finds the source by its id, and posts the events that are new to its feed as news in
// that feed's outbox (receive.go). The outbox tells the news to each subscriber in turn (outbox.go,
// news.go).
//
// # How a watch moves
//
// Every stream has a role, such as live, catch-up or leaving (stream.go). Whenever something happens to
// a feed's sources, Engine.place compares them with those roles (place.go). It adds a source where the
// feed belongs, and drops the old one once the new one is proven, which mostly means synced. A
// reconnect, a failover, the end of a catch-up, an expired token and a standby are all that one step.
//
// If the new source fails, the feed stays with the old one. A stream that does not work is given a
// minute to recover (tick.go).
//
// # Locking
//
// All engines that share a [Config] must be called under one mutex, which they never release. They call
// their [Host], [Driver] and [Sink] under it too, so those must neither block nor call back. Work that
// grows with the number of watches is a job, of which a call does at most a slice (job.go).
package engine
