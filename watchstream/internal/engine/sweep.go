package engine

import (
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// When a watch is cancelled, etcd keeps the responses that were queued for its id in memory, until the
// stream ends or the id is created again. A pause or a hand-over cancels a busy feed that the stock
// client would have kept, so the engine cleans up with a sweep: it creates the id once more, from a
// revision that will never come, and cancels that too.

type sweepState uint8

const (
	noSweep    sweepState = iota
	needsSweep            // the feed is busy, so once a cancel of it is answered, a sweep follows
	sweeping              // the feed is a sweep. If it brings events there may be more, and another follows.
)

// sweep queues a sweep for f, whose id the server has just freed, if it needs one.
func (s *Stream) sweep(f *feed) {
	if f.sweep == needsSweep && !s.retired() && s.conn.dialect == wire.Etcd && s.conn.ids == echoed {
		broom := &feed{spec: f.spec, id: f.id, from: never - 1, sweep: sweeping}
		s.conn.sweeps = append(slices.DeleteFunc(s.conn.sweeps, func(f *feed) bool { return f.state != unsent }), broom)
		s.enqueue(broom)
	}
}

func (s *Stream) dropSweeps() {
	for _, f := range s.conn.sweeps {
		if f.state == unsent {
			s.dequeue(f)
		}
	}
}
