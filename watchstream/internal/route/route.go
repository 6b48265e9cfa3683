// Package route is all that the watch path and failover know of each other. The watch path asks a
// [Router] for gRPC streams. Failover looks at each [Stream], and advises it.
package route

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Router opens watch streams on members that are well. It is safe for concurrent use.
type Router interface {
	// Join registers s until [Seat.Leave]. It does not block, and does not call s before it returns.
	Join(s Stream) Seat
	// Close is called once, after every seat has been left.
	Close()
}

// Seat is one stream's registration with a [Router].
type Seat interface {
	// Open makes one attempt at a gRPC stream, which lasts until ctx ends. It is called again, with a
	// higher Attempt, only if the server never answered on the last one.
	//
	// If the stream has a history and the member is on a connection that is new since, Open first looks
	// for proof of a restore, for a bounded time.
	Open(ctx context.Context, o Opening) (Link, error)
	// Turn spaces out the probes of all streams of the client. It reserves the next free stretch of the
	// given length, and returns how long it is until that begins. It does not block, and is called under
	// the Watcher's mutex.
	Turn(length time.Duration) time.Duration
	// OnlyLearners reports whether every endpoint seems to be a learner, so that retrying is useless.
	// refusals is how many times in a row a learner has refused the stream.
	OnlyLearners(refusals int) bool
	// Leave undoes Join. It may wait for the router's goroutines.
	Leave()
}

// Opening is a request for a gRPC stream.
type Opening struct {
	// Attempt counts the stream's calls of Open, from 1.
	Attempt int
	// FreshToken is set if etcd has refused the client's token.
	FreshToken bool
	// ApartFrom is set for a standby, which must be on another member than that stream. If there is
	// none, Open fails with Unavailable.
	ApartFrom Seat
}

// Link is an open gRPC stream.
type Link struct {
	pb.Watch_WatchClient
	// Addr is the address of the member that serves it, or "" if that is not known.
	Addr string
}

// Stream is a watch stream, as failover sees it. Its methods take the Watcher's mutex, so call them
// with no lock held.
type Stream interface {
	Status() Status
	// Advise is called whenever the advice changes.
	Advise(Advice)
	// RolledBack says that the cluster has lost the history was, which the stream gave in a Status. err
	// wraps [wire.ErrClusterChanged].
	RolledBack(was wire.History, err error)
	// Readable returns a key that the stream's user may read, or "", and any token that the stream's
	// caller gave in its metadata.
	Readable() (key string, token metadata.MD)
	// Unreadable says that the key was refused, so that Readable gives another.
	Unreadable()
}

// Status is the state of a [Stream].
type Status struct {
	// Connected is set once the server has answered on the present attempt. Server is zero until then.
	Connected bool
	Server    wire.Capabilities
	// Head is the highest revision that the server has shown on this stream.
	Head int64
	// Answers counts the answers to its creates, and Events the responses with events. Waiting is set
	// while a create has yet to be answered. An idle stream sends one about every 5 s.
	Answers, Events uint64
	Waiting         bool
	// History is what its watches have seen, on this stream or any other.
	History wire.History
	// RequiresLeader is set if its callers expect it to end when its member has no leader.
	RequiresLeader bool
	// Standby is set if its Watcher keeps every watch on two members. It then needs Advice.Spare, and
	// is not to be moved merely to even out load.
	Standby bool
}

// Advice is failover's view of a [Stream].
type Advice struct {
	// Attempt is the one that the advice is about.
	Attempt int
	// Trouble is why the stream is not working, or nil if it is. It is kept up to date after a Move too.
	Trouble error
	// Move says that a new stream would do better. A stream that is not Connected makes another attempt.
	// One that is has its watches opened on a new stream as well, and closes once they all work there.
	// Those that cannot be opened there stay. They are given up after a minute of Trouble.
	Move bool
	// Spare says that another member is well enough for a standby.
	Spare bool
}
