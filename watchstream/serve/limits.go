package serve

import (
	"errors"
	"fmt"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The limits that a [Server] has unless it is given others. All are far above real use.
const (
	DefaultMaxWatches  = 1_000_000
	DefaultMaxQueued   = 2_000_000
	DefaultWatchMemory = 4 << 30
)

const (
	// watchSize is about the memory of a watch beyond its range, and requestSize that of a queued request.
	watchSize, requestSize = 600, 48
	// One stream may have a streamShare'th of the memory. Once all of it is spent, the streams share
	// a further headroom'th equally, so that small clients are still served.
	streamShare, headroom = 4, 8
)

// Option sets a limit of a [Server].
type Option func(*limits) error

type limits struct {
	watches, queued, memory int64
	// keys is the most bytes that a watch's key and range end may have. A larger request would
	// make gRPC end the stream to etcd, which other clients share.
	keys int
}

func newLimits(opts []Option) (limits, error) {
	l := limits{watches: DefaultMaxWatches, queued: DefaultMaxQueued, memory: DefaultWatchMemory}
	for _, opt := range opts {
		if opt == nil {
			return l, errors.New("serve: an option is nil: leave it out")
		}
		if err := opt(&l); err != nil {
			return l, err
		}
	}
	return l, nil
}

// WithMaxWatches sets how many watches one stream may have. Further ones are refused.
func WithMaxWatches(n int) Option {
	return func(l *limits) error { return set(&l.watches, int64(n), "WithMaxWatches") }
}

// WithMaxQueued sets how many responses to requests may wait for a client that does not read.
// Past that, its stream ends with gRPC's ResourceExhausted. Events do not count here: they wait
// within the Watcher's backlog budget.
func WithMaxQueued(n int) Option {
	return func(l *limits) error { return set(&l.queued, int64(n), "WithMaxQueued") }
}

// WithWatchMemory sets how many bytes the watches and queued requests of all streams may take,
// at 600 bytes and its keys for a watch. One stream may have a quarter. Further watches are refused.
func WithWatchMemory(bytes int64) Option {
	return func(l *limits) error { return set(&l.memory, bytes, "WithWatchMemory") }
}

func set(limit *int64, n int64, option string) error {
	if n <= 0 {
		return fmt.Errorf("serve: %s(%d): pass a positive number", option, n)
	}
	*limit = n
	return nil
}

// quota is what all streams of a server hold, and how much they may.
type quota struct {
	limits
	streams, allWatches, bytes atomic.Int64
}

// tab is one stream's part of a quota. Its receiver takes, and its sender gives back.
type tab struct {
	quota                  *quota
	watches, queued, bytes atomic.Int64
}

// affords reports whether the stream may have n more bytes.
func (t *tab) affords(n int64) bool {
	q, own := t.quota, t.bytes.Load()+n
	return own <= q.memory/streamShare && (q.bytes.Load()+n <= q.memory || own <= q.memory/headroom/max(1, q.streams.Load()))
}

func (t *tab) add(bytes int64) {
	t.bytes.Add(bytes)
	t.quota.bytes.Add(bytes)
}

// refusal is the limit that a watch would pass.
type refusal uint8

const (
	noRefusal refusal = iota
	tooManyWatches
	noMemory
	tooLarge
)

func (l limits) explain(r refusal) string {
	switch r {
	case tooManyWatches:
		return fmt.Sprintf("watchstream: too many watches: the server allows %d on one stream", l.watches)
	case tooLarge:
		return fmt.Sprintf("watchstream: the key and the range end are too large: the server allows %d bytes", l.keys)
	default:
		return "watchstream: too many watches: the server has no more memory for those of this stream"
	}
}

// takeWatch counts a watch whose keys have that size, unless it refuses it.
func (t *tab) takeWatch(keys int) refusal {
	switch {
	case keys > t.quota.keys:
		return tooLarge
	case t.watches.Load() >= t.quota.watches:
		return tooManyWatches
	case !t.affords(watchSize + int64(keys)):
		return noMemory
	}
	t.countWatch(+1, keys)
	return noRefusal
}

func (t *tab) countWatch(n int64, keys int) {
	t.watches.Add(n)
	t.quota.allWatches.Add(n)
	t.add(n * (watchSize + int64(keys)))
}

// takeRequest returns an error if the stream has too many that await their response.
func (t *tab) takeRequest() error {
	// A stream that is at its limit of watches must still be able to cancel them all.
	queued := t.queued.Load()
	if queued >= t.quota.queued || (queued > 2*t.watches.Load()+minQueued && !t.affords(requestSize)) {
		return status.Errorf(codes.ResourceExhausted, "watchstream: %d responses wait for a client that does not read them", queued)
	}
	t.countRequest(+1)
	return nil
}

// minQueued is how many requests a stream may queue however short memory is.
const minQueued = 1024

func (t *tab) countRequest(n int64) {
	t.queued.Add(n)
	t.add(n * requestSize)
}

// settle gives back all that the stream has. Nothing may be taken after it.
func (t *tab) settle() {
	t.quota.allWatches.Add(-t.watches.Swap(0))
	t.quota.bytes.Add(-t.bytes.Swap(0))
	t.quota.streams.Add(-1)
}
