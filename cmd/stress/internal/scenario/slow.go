package scenario

import (
	"context"
	"runtime"
	"strings"
	"sync/atomic"

	"go.etcd.io/etcd/server/v3/embed"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest/history"
)

const (
	mebibyte      = 1 << 20
	slowValueSize = 64 << 10
)

// keepFewEntries keeps raft's copy of the writes out of the measured heap.
func keepFewEntries(cfg *embed.Config) { cfg.SnapshotCatchUpEntries = 10 }

func slow(r *rig) error {
	if err := r.begin(); err != nil {
		return err
	}
	r.kept = 1
	key := r.key("slow")
	var unread *history.Watch
	if err := r.open(1, func(int) { unread = r.history.Watch(r.life, r.watcher, key) }); err != nil {
		return err
	}
	before := liveHeap()

	r.record.measure()
	writes, value := r.Parameters.MiB*(mebibyte/slowValueSize), strings.Repeat("x", slowValueSize)
	for i := range writes {
		if err := context.Cause(r.ctx); err != nil {
			return err
		}
		if i%(mebibyte/slowValueSize) == 0 {
			r.progress(result.Progress{Phase: "writing", Done: i, Total: writes})
		}
		if _, err := r.put(key, value); err != nil {
			return err
		}
	}
	if err := r.hold("holding", aftermath); err != nil {
		return err
	}
	r.note("With the watch unread, the process held %d MiB more.", max(liveHeap()-before, 0)/mebibyte)

	r.record.mark("read")
	var delivered atomic.Int64
	go r.consume(r.life, unread, countInto(&delivered))
	return r.await("reading", func() int { return writes - int(delivered.Load()) }, neverCame)
}

func liveHeap() int64 {
	// The first collection only moves pooled buffers to where the second frees them.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
