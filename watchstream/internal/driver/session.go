package driver

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/members"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// progressTick is the period of [engine.Stream.Tick], and that of etcd's catch-up loop.
	progressTick = 100 * time.Millisecond
	// sendGrace is how long Recv has to say why a Send failed.
	sendGrace = time.Second
	// maxOpenDoublings caps the time limit on opening, at 192 s by default.
	maxOpenDoublings = 4
)

var errOpenTimeout = status.Error(codes.Unavailable, "watchstream: opening the stream timed out")

// session is the life of one gRPC stream: a receiver that waits for nothing but Recv,
// and a sender that alone calls Send. Neither ever waits for the other, which is why
// the server cannot wedge them by waiting for both.
type session struct {
	stream *stream
	cancel context.CancelCauseFunc
	done   chan struct{}

	// Set before done is closed.
	err    error
	opened bool
}

// startSession serves link, or if that is nil opens one after delay.
func (s *stream) startSession(link *members.Link, delay time.Duration) *session {
	ctx, cancel := context.WithCancelCause(s.ctx)
	ss := &session{stream: s, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(ss.done)
		if link == nil {
			backoff.Sleep(ctx, delay)
			if link, ss.err = ss.open(ctx); ss.err != nil {
				return
			}
		}
		ss.opened = true
		ss.err = ss.serve(ctx, link)
	}()
	return ss
}

// open has a time limit, because logging in may never return: etcd's client retries a
// refused login by recursion. The limit grows, so that a login that is only slow succeeds.
func (ss *session) open(ctx context.Context) (*members.Link, error) {
	s := ss.stream
	if timeout := s.pool.StallTimeout; timeout > 0 {
		limit := max(timeout, timeout<<(1+s.abandonedOpens)) // max, should it overflow
		defer time.AfterFunc(limit, func() { ss.cancel(errOpenTimeout) }).Stop()
	}
	link, err := s.pool.Router.Open(ctx)
	switch {
	case err == nil:
		s.abandonedOpens = 0
	case ctx.Err() != nil:
		s.abandonedOpens = min(s.abandonedOpens+1, maxOpenDoublings)
		err = context.Cause(ctx)
	}
	return link, err
}

// close ends the session, waits for its goroutines, and returns the error that it met.
func (ss *session) close() error {
	ss.cancel(nil)
	<-ss.done
	return ss.err
}

func (ss *session) serve(ctx context.Context, link *members.Link) error {
	var others sync.WaitGroup
	defer others.Wait()
	defer ss.cancel(nil)
	others.Go(func() {
		err := ss.send(ctx, link.Stream)
		if err != nil {
			backoff.Sleep(ctx, sendGrace)
			ss.cancel(status.Error(codes.Unavailable, "watchstream: sending failed: "+err.Error()))
		}
	})
	others.Go(func() {
		<-ctx.Done()
		link.Close()
	})

	err := ss.receive(link)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (ss *session) receive(link *members.Link) error {
	s := ss.stream
	for first := true; ; first = false {
		resp, err := link.Stream.Recv()
		if err != nil {
			return err
		}
		if first {
			peer := link.Peer()
			s.locked(func() { s.link, s.peer = link, peer })
		}
		s.locked(func() { s.core.Receive(resp) })
	}
}

// send returns nil when ctx ends.
func (ss *session) send(ctx context.Context, to pb.Watch_WatchClient) error {
	s := ss.stream
	var requests []wire.Request
	var tick <-chan time.Time // nil unless one is on its way
	for {
		var needsTick bool
		s.locked(func() {
			requests = s.core.Take(requests[:0])
			needsTick = s.core.NeedsTick()
		})
		for _, r := range requests {
			if err := to.Send(r.Proto()); err != nil {
				return err
			}
		}
		if len(requests) > 0 {
			clear(requests)
			s.Wake() // there may be more
		}
		if needsTick && tick == nil {
			tick = time.After(progressTick)
		}
		select {
		case <-s.wake:
		case <-tick:
			tick = nil
			s.locked(s.core.Tick)
		case <-ctx.Done():
			return nil
		}
	}
}
