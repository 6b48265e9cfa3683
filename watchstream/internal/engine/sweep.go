package engine

import (
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// etcd sets aside the responses that are queued for an id when it is cancelled, and keeps them
// until the stream ends or the id is created again. A pause or a hand-over cancels a busy feed
// that the stock client would have kept, so the engine sweeps up after it: it creates the id
// once more, from a revision that will never come, and cancels that too.

type sweepState uint8

const (
	noSweep    sweepState = iota
	needsSweep            // it is busy: if it is cancelled, a sweep follows the answer
	sweeping              // if this brings any events there may be more, and it needs another
)

// sweep takes a feed whose id the server has just freed.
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
