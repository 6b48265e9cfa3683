package failover

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// rangeStream is a RangeStream call, which gets a second attempt until its answer has begun.
type rangeStream struct {
	// The embedded stream is the first attempt, which takes the request.
	grpc.ClientStream
	request any
	sent    chan struct{} // closed once request is set

	// winner runs the race when it is first called.
	winner func() grpc.ClientStream
	// end releases the call's contexts.
	end context.CancelFunc
}

var errNoAnswer = errors.New("watchstream: the stream ended without an answer")

func (c *calls) rangeStream(ctx context.Context, opts []grpc.CallOption, open opener) (grpc.ClientStream, error) {
	ctx, end := context.WithCancel(ctx)
	firstCtx, abandon := context.WithCancel(ctx)
	r := &race{calls: c, first: placement{calls: c}, abandon: abandon, repeatable: func() bool { return true }}
	first, err := open(r.first.in(firstCtx), opts)
	if err != nil {
		end()
		return nil, err
	}
	s := &rangeStream{ClientStream: first, sent: make(chan struct{}), end: end}

	var second atomic.Pointer[grpc.ClientStream]
	r.again = func(racing context.Context) error {
		// A second attempt that wins outlives the race.
		ctx, cancel := context.WithCancel(placementOf(racing).in(ctx))
		detach := context.AfterFunc(racing, cancel)
		stream, err := s.repeat(ctx, new(outputs).divert(opts), open)
		if !detach() || err != nil {
			cancel()
			return errors.Join(err, racing.Err())
		}
		second.Store(&stream)
		return nil
	}
	s.winner = sync.OnceValue(func() grpc.ClientStream {
		racing, stop := context.WithCancel(ctx)
		defer stop()
		_, _ = r.run(racing, stop, func() error { return awaitAnswer(first) })
		if won := second.Load(); won != nil { // the first has been ended, even if its answer had just begun
			return *won
		}
		return first
	})
	return s, nil
}

func (s *rangeStream) repeat(ctx context.Context, opts []grpc.CallOption, open opener) (grpc.ClientStream, error) {
	select {
	case <-s.sent:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	stream, err := open(ctx, opts)
	if err != nil {
		return nil, err
	}
	_ = stream.SendMsg(s.request) // a failure shows in the answer
	_ = stream.CloseSend()
	return stream, awaitAnswer(stream)
}

// awaitAnswer waits for the header, which etcd sends with its first response.
func awaitAnswer(stream grpc.ClientStream) error {
	if header, _ := stream.Header(); header == nil {
		return errNoAnswer
	}
	return nil
}

func (s *rangeStream) SendMsg(m any) error {
	err := s.ClientStream.SendMsg(m)
	if s.request == nil {
		s.request = m
		close(s.sent)
	}
	return err
}

func (s *rangeStream) Header() (metadata.MD, error) { return s.winner().Header() }
func (s *rangeStream) Trailer() metadata.MD         { return s.winner().Trailer() }

func (s *rangeStream) RecvMsg(m any) error {
	err := s.winner().RecvMsg(m)
	if err != nil {
		s.end()
	}
	return err
}
