// Package batch is one response of the server, as the engine hands it to delivery. All
// watches that get it share it.
package batch

import (
	"reflect"
	"slices"
	"sort"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// maxChain is how many bytes of batches are linked in a row. Whoever holds the first keeps
// the rest alive, without their being counted.
const maxChain = 64 << 10

// Batch is the events of one or more whole revisions, in order, or with none a progress notice.
//
// Header, Events and NoPrevKV never change, so any goroutine may read them. The methods, and the other
// fields that are not atomic, need the Watcher's mutex.
type Batch struct {
	// Header has the revision of the last event.
	Header wire.Header
	Events []*mvccpb.Event
	// NoPrevKV is set if the events may have previous values that were not asked for.
	NoPrevKV bool

	// Copied is set once a watch has been given a copy of its events.
	Copied bool
	// Holders is how many references queues have to it.
	Holders int32
	// Outlets is how many remote clients have been given it.
	Outlets atomic.Int32
	// QueuedAt is when it was first queued, on delivery's clock.
	QueuedAt time.Duration

	// Twins that fall behind together hold the same batches in the same order. Those are
	// linked, so that a queue needs only the ends of a run, and not an entry for each.
	next  *Batch
	chain int64 // the bytes from the first of its chain up to it, or 0 if it follows none

	part *Batch // the latest result of Part
	size int64  // 0 until it is needed
}

var (
	batchSize    = int64(reflect.TypeFor[Batch]().Size())
	keyValueSize = int64(reflect.TypeFor[mvccpb.KeyValue]().Size())
	// eventSize is the memory of an event beyond its key, its value and any previous value.
	eventSize = int64(reflect.TypeFor[mvccpb.Event]().Size()+reflect.TypeFor[*mvccpb.Event]().Size()) + keyValueSize
)

// Size returns all the memory that b holds.
func (b *Batch) Size() int64 {
	if b.size == 0 {
		b.size = batchSize + sizeOf(b.Events, true)
	}
	return b.size
}

// CopySize returns the memory of a watch's copy of b.Events[from:to].
func (b *Batch) CopySize(from, to int) int64 {
	if to-from == len(b.Events) && !b.NoPrevKV {
		return b.Size() - batchSize
	}
	return sizeOf(b.Events[from:to], !b.NoPrevKV)
}

func sizeOf(events []*mvccpb.Event, withPrevKV bool) (size int64) {
	for _, ev := range events {
		size += eventSize + int64(len(ev.Kv.Key)+len(ev.Kv.Value))
		if prev := ev.PrevKv; prev != nil && withPrevKV {
			size += keyValueSize + int64(len(prev.Key)+len(prev.Value))
		}
	}
	return size
}

// Part returns a batch of the first revisions of b.Events[from:], which does not keep the others
// alive. It ends with the revision that takes it to the given size. Twins get the same part, whatever
// size they ask for, so that they share it.
func (b *Batch) Part(from int, size int64) *Batch {
	if b.part != nil && b.part.Events[0] == b.Events[from] {
		return b.part
	}
	to := from
	for ; to < len(b.Events) && size > 0; to++ {
		size -= sizeOf(b.Events[to:to+1], true)
	}
	last := b.Events[to-1].Kv.ModRevision
	events := slices.Clone(b.Events[from:FirstAfter(b.Events, last)])
	b.part = &Batch{Header: b.Header.At(last), Events: events, NoPrevKV: b.NoPrevKV}
	return b.part
}

// Link makes next the successor of b, unless either is already linked to another, either has no
// events, or the chain would grow too large.
func (b *Batch) Link(next *Batch) {
	if b.next != nil || next.chain != 0 || len(b.Events) == 0 || len(next.Events) == 0 {
		return
	}
	if chain := max(b.chain, b.Size()) + next.Size(); chain <= maxChain {
		b.next, next.chain = next, chain
	}
}

// Next returns the successor of b, or nil.
func (b *Batch) Next() *Batch { return b.next }

// FirstAfter returns the index of the first of events that is above revision.
func FirstAfter(events []*mvccpb.Event, revision int64) int {
	if events[0].Kv.ModRevision > revision {
		return 0
	}
	return sort.Search(len(events), func(i int) bool { return events[i].Kv.ModRevision > revision })
}
