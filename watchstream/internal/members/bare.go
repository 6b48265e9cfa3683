package members

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// onlyMember stands for whatever a bare WatchClient leads to.
const onlyMember health.ID = "only"

// ForWatchClient returns a client that can do nothing but open streams on wc.
func ForWatchClient(wc pb.WatchClient, opts []grpc.CallOption, timing Timing) *Client {
	c := &Client{reach: health.Blind, streamOptions: opts, newNetwork: func(m *monitor) network {
		m.connected(health.Conn{ID: onlyMember})
		return bare{wc, m}
	}}
	c.key = monitorKey{bare: c, Timing: timing}
	return c
}

type bare struct {
	wc      pb.WatchClient
	monitor *monitor
}

func (bare) endpoints() []string { return nil }
func (bare) follow(health.Plan)  {}

func (b bare) open(ctx context.Context, o opening) (Link, error) {
	stream, err := b.wc.Watch(ctx, o.options...)
	return Link{Watch_WatchClient: stream, Member: onlyMember}, err
}

func (b bare) ask(checks []check) {
	for _, c := range checks {
		b.monitor.goroutines.Go(func() { c.answer(b.probe(c.Limit)) })
	}
}

// probe times the first round trip of a new stream.
func (b bare) probe(limit time.Duration) health.Answer {
	ctx, cancel := context.WithTimeout(b.monitor.ctx, limit)
	defer cancel()
	stream, err := b.wc.Watch(ctx)
	began := time.Now()
	if err == nil && stream != nil {
		_ = stream.Send(wire.Probe(0).Proto()) // Recv has the reason for a failure
		_, err = stream.Recv()
	}
	if ctx.Err() != nil {
		return health.Answer{Outcome: health.Failed}
	}
	return health.Answer{Outcome: outcome(err), Took: time.Since(began)}
}
