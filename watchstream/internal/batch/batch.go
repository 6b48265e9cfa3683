// Package batch is one response of the server, as the engine hands it to delivery. All
// watches that get it share it, and nobody edits it.
package batch

import (
	"reflect"
	"sort"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// maxChain is how many bytes of batches are linked in a row. Whoever holds the first keeps
// the rest alive, without their being counted.
const maxChain = 64 << 10

// Batch is the events of one or more whole revisions, in order, or with none a progress
// notice. It is safe for concurrent use.
type Batch struct {
	// Header has the revision of the last event.
	Header wire.Header
	Events []*mvccpb.Event
	// Holders is how many times backlogs hold it, and Outlets how many remote clients have been given it.
	Holders, Outlets atomic.Int32
	// HeldSince is when a backlog first held it, on delivery's clock, or 0 if none has.
	HeldSince atomic.Int64
	// NoPrevKV is set if the events may have previous values that were not asked for.
	NoPrevKV bool
	// Copied is set once a copy of its events has been counted against the budget.
	Copied atomic.Bool

	// Twins that fall behind together hold the same batches in the same order. Those are
	// linked, so that a backlog needs only the ends of a run, and not an entry for each.
	linking sync.Once
	chain   atomic.Int32 // the bytes from the first of its chain up to it
	next    atomic.Pointer[Batch]

	size atomic.Int64 // 0 until it is needed
}

var (
	batchSize    = int64(reflect.TypeFor[Batch]().Size())
	keyValueSize = int64(reflect.TypeFor[mvccpb.KeyValue]().Size())
	// eventSize is the memory of an event beyond its key, its value and any previous value.
	eventSize = int64(reflect.TypeFor[mvccpb.Event]().Size()+reflect.TypeFor[*mvccpb.Event]().Size()) + keyValueSize
)

// CopySize returns the memory of a watch's copy of b.Events[from:to].
func (b *Batch) CopySize(from, to int) int64 { return sizeOf(b.Events[from:to], !b.NoPrevKV) }

func sizeOf(events []*mvccpb.Event, withPrevKV bool) (size int64) {
	for _, ev := range events {
		size += eventSize + int64(len(ev.Kv.Key)+len(ev.Kv.Value))
		if prev := ev.PrevKv; prev != nil && withPrevKV {
			size += keyValueSize + int64(len(prev.Key)+len(prev.Value))
		}
	}
	return size
}

// Size returns all the memory that b holds.
func (b *Batch) Size() int64 {
	size := b.size.Load()
	if size == 0 {
		size = batchSize + sizeOf(b.Events, true)
		b.size.Store(size)
	}
	return size
}

// Follows reports whether b is linked behind prev, which it is if the first to ask said so.
func (b *Batch) Follows(prev *Batch) bool {
	b.linking.Do(func() {
		if chain := max(int64(prev.chain.Load()), prev.Size()) + b.Size(); chain <= maxChain && prev.next.CompareAndSwap(nil, b) {
			b.chain.Store(int32(chain))
		}
	})
	return prev.Next() == b
}

// Next returns the batch that is linked behind b, or nil.
func (b *Batch) Next() *Batch { return b.next.Load() }

// FirstAfter returns the index of the first of events that is above revision.
func FirstAfter(events []*mvccpb.Event, revision int64) int {
	if events[0].Kv.ModRevision > revision {
		return 0
	}
	return sort.Search(len(events), func(i int) bool { return events[i].Kv.ModRevision > revision })
}
