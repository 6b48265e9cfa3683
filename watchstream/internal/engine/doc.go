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
// feed belongs, and drops the old one once the new one is synced. A reconnect, a failover, the end of a
// catch-up, an expired token and a standby are all that one step.
//
// # Locking
//
// All engines that share a [Config] must be called under one mutex, which they never release. They call
// their [Host], [Driver] and [Sink] under it too, so those must neither block nor call back. Work that
// grows with the number of watches is a job, of which a call does at most a slice (job.go).
package engine
