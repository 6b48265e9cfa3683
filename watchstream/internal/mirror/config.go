package mirror

import (
	"iter"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// Config is what differs between the users of a [Mirror]. Log and Backlog must be set.
type Config struct {
	Log *zap.Logger
	// Backlog is roughly how many bytes of updates may wait for one subscriber before a
	// difference replaces them.
	Backlog int
	// SingleKey narrows the prefix to the one key that equals it.
	SingleKey bool
	// MaxPage limits the keys in one page of a list. Zero leaves the size of a page to its bytes.
	MaxPage int64
	// Heartbeat is the longest time between two reads of etcd. Jitter shortens it by up to half.
	// With zero, an idle mirror reads nothing.
	Heartbeat time.Duration
	// Decoder, if set, gives each snapshot a decoded form.
	Decoder Decoder

	// FirstList, if set, is a read of the whole prefix, from which the mirror starts in place of its own list.
	FirstList *clientv3.GetResponse
	// ReadsAwaitLeader has reads wait on a member that has no leader. Otherwise they fail at once and
	// find another member sooner, but etcd's client repeats them 40 times a second while there is none.
	ReadsAwaitLeader bool
	// StreamName, if set, makes the mirrors that have it share a gRPC stream on etcd's own Watcher. Each
	// would otherwise open its own, and with a password each stream costs etcd a login.
	StreamName string
}

// A Decoder keeps another form of the keys in step with them.
type Decoder interface {
	// Apply makes the changes, and returns an immutable copy of the result. Calls come one at a time.
	Apply(changes iter.Seq[Change], log *zap.Logger) Decoded
}

// Decoded is what a [Decoder] has made of the keys of one snapshot.
type Decoded interface {
	// InvalidKeys returns the number of keys that did not decode.
	InvalidKeys() int
}
