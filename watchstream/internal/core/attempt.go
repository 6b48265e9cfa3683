package core

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// sendGrace is how long to wait, after Send has failed, for Recv to return the real reason.
	sendGrace = time.Second
	// maxRoomWait is how long the catch-up stream's receiver waits for a consumer to make room, before it
	// lets a refill be paused once more. If a wait was in vain, it does not wait at all for the next 4*maxRoomWait.
	maxRoomWait = 50 * time.Millisecond
)

// attempt opens a gRPC stream after delay, serves it, and returns what ended it.
//
// The stream has a receiver, which alone calls Recv, and a sender, which alone calls Send. The receiver
// also does the engine's work for each response, and on the catch-up stream may briefly wait for a consumer.
// But neither ever waits for the other, so a server that stops reading until it has been read cannot
// deadlock them.
//
// Opening has no time limit of its own. etcd keeps working on a login even after the client has given
// up, so a timeout would only add load. Failover, which can tell a slow member from a dead one, decides
// when to give up.
func (s *stream) attempt(delay time.Duration) (opened bool, err error) {
	ctx, cancel := context.WithCancelCause(s.ctx)
	var sender sync.WaitGroup
	defer sender.Wait()
	defer cancel(nil)

	backoff.Sleep(ctx, delay)
	var opening route.Opening
	s.locked(func() {
		s.opening.Attempt++
		opening, s.endAttempt = s.opening, cancel
	})
	link, err := s.seat.Open(ctx, opening)
	if opened = err == nil; opened {
		s.locked(func() { s.addr, s.openedAt, s.opening.FreshToken = link.Addr, time.Now(), false })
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
	var nextWait time.Time
	for {
		resp, err := from.Recv()
		if err != nil {
			return err
		}
		if s.giveToEngine(resp, false) {
			continue
		}
		if time.Now().After(nextWait) && s.awaitRoom(resp) {
			continue
		}
		s.giveToEngine(resp, true)
		if time.Now().After(nextWait) {
			nextWait = time.Now().Add(4 * maxRoomWait)
		}
	}
}

// giveToEngine reports whether the engine took resp. Unless force is set, resp is kept back if it
// would pause a watch that is catching up.
func (s *stream) giveToEngine(resp *pb.WatchResponse, force bool) bool {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.finishJobs()
	if !force && s.inEngine.WouldPause(resp) {
		return false
	}
	s.inEngine.Receive(resp)
	return true
}

// awaitRoom gives a consumer that is catching up a moment to make room for resp.
func (s *stream) awaitRoom(resp *pb.WatchResponse) bool {
	for deadline := time.Now().Add(maxRoomWait); time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
		if s.giveToEngine(resp, false) {
			return true
		}
	}
	return false
}

// send is the sender's loop. It returns the error of a Send, or nil when ctx ends.
func (s *stream) send(ctx context.Context, to pb.Watch_WatchClient) error {
	var requests []wire.Request
	for {
		s.locked(func() { requests = s.inEngine.Take(requests[:0]) })
		for _, r := range requests {
			if err := to.Send(r.Proto()); err != nil {
				return err
			}
		}
		clear(requests)
		select {
		case <-s.wake:
		case <-ctx.Done():
			return nil
		}
	}
}
