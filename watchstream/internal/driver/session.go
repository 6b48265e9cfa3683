package driver

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// progressTick is the period of [engine.Stream.Tick], and that of etcd's catch-up loop.
	progressTick = 100 * time.Millisecond
	// sendGrace is how long to wait, after Send has failed, for Recv to return the real reason.
	sendGrace = time.Second
	// maxHold is how long the catch-up stream's receiver waits for a consumer to make room, before it
	// pauses that watch again. If a wait was in vain, it does not wait at all for the next 4*maxHold.
	maxHold = 50 * time.Millisecond
)

// session is the life of one gRPC stream. It has a receiver, which waits for nothing but Recv, and a
// sender, which alone calls Send. Neither ever waits for the other, so a server that stops reading
// until it has been read cannot deadlock them.
type session struct {
	number uint64
	cancel context.CancelCauseFunc // nil between two sessions
	// The rest is zero until it is known.
	member    health.ID
	addr      string
	opened    time.Time
	handshake time.Duration
}

// runSession opens a gRPC stream after delay, and returns what ended it.
//
// Opening has no time limit of its own. etcd keeps working on a login even after the client has given
// up, so a timeout would only add load. Package health, which can tell a slow member from a dead one,
// decides when to give up.
func (s *stream) runSession(delay time.Duration) (opened bool, err error) {
	ctx, cancel := context.WithCancelCause(s.ctx)
	var sender sync.WaitGroup
	defer sender.Wait()
	defer cancel(nil)
	s.locked(func() { s.session = session{number: s.session.number + 1, cancel: cancel} })

	backoff.Sleep(ctx, delay)
	home := s.seat.Home()
	s.locked(func() { s.session.member = home })
	link, err := s.seat.Open(ctx, home, s.staleToken)
	if opened = err == nil; opened {
		s.staleToken = false
		s.locked(func() { s.session.member, s.session.addr, s.session.opened = link.Member, link.Addr, time.Now() })
		sender.Go(func() {
			if err := s.send(ctx, link); err != nil {
				backoff.Sleep(ctx, sendGrace)
				cancel(status.Error(codes.Unavailable, "watchstream: sending failed: "+err.Error()))
			}
		})
		err = s.receive(link)
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return opened, err
}

func (s *stream) receive(from pb.Watch_WatchClient) error {
	var nextHold time.Time
	for {
		resp, err := from.Recv()
		if err != nil {
			return err
		}
		if s.offer(resp, false) {
			continue
		}
		if time.Now().After(nextHold) && s.hold(resp) {
			continue
		}
		if s.offer(resp, true); time.Now().After(nextHold) {
			nextHold = time.Now().Add(4 * maxHold)
		}
	}
}

// offer gives resp to the engine and reports true. If resp would pause a watch that is catching up,
// and force is not set, it reports false instead.
func (s *stream) offer(resp *pb.WatchResponse, force bool) bool {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	if !force && s.core.WouldPause(resp) {
		return false
	}
	s.core.Receive(resp)
	return true
}

// hold gives a consumer that is catching up a moment to make room for resp.
func (s *stream) hold(resp *pb.WatchResponse) bool {
	for deadline := time.Now().Add(maxHold); time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
		if s.offer(resp, false) {
			return true
		}
	}
	return false
}

// send is the sender's loop. It returns the error of a Send, or nil when ctx ends.
func (s *stream) send(ctx context.Context, to pb.Watch_WatchClient) error {
	var requests []wire.Request
	var tick <-chan time.Time // nil unless a tick is scheduled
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
