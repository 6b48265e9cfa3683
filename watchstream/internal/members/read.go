package members

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Reading is the result of a linearizable read.
type Reading struct {
	// Answered is set if a member with a leader answered, and Refused if it refused the user.
	Answered, Refused bool
	// These are 0 unless a key was read.
	ClusterID uint64
	Revision  int64
	// PeerLeaderless is set if the member at the given address said that it has no leader.
	PeerLeaderless bool
}

// CanRead reports whether the router has a client to read through.
func (r *Router) CanRead() bool { return r.client != nil }

// Read asks the cluster for its revision, by counting key. If that is "", it asks only
// whether there is a leader. It tries link's own connection first, if it has one, and
// then another endpoint every tick.
func (r *Router) Read(ctx context.Context, link *Link, peerAddr, key string, tick time.Duration) Reading {
	var conns []*grpc.ClientConn
	if link != nil && link.conn != nil {
		conns = append(conns, link.conn)
	}
	for range max(1, len(r.client.Endpoints())) {
		conns = append(conns, r.client.ActiveConnection())
	}
	ctx, cancel := context.WithTimeout(ctx, time.Duration(len(conns)+2)*tick)
	defer cancel()

	var leaderless atomic.Bool
	reading, _ := hedge(ctx, len(conns), tick, func(ctx context.Context, i int) (Reading, error) {
		var from peer.Peer
		reading, err := r.read(ctx, conns[i], key, grpc.Peer(&from))
		if errors.Is(err, rpctypes.ErrNoLeader) && from.Addr != nil && from.Addr.String() == peerAddr {
			leaderless.Store(true)
		}
		return reading, err
	}, func(Reading) {})
	reading.PeerLeaderless = leaderless.Load()
	return reading
}

func (r *Router) read(ctx context.Context, conn *grpc.ClientConn, key string, opts ...grpc.CallOption) (Reading, error) {
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	opts = append(opts, r.opts...)
	if key == "" {
		// etcd looks for a leader before any call, and this one needs no permission.
		_, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{}, opts...)
		if err != nil && !wire.Refusal(err) {
			return Reading{}, rpctypes.Error(err)
		}
		return Reading{Answered: true}, nil
	}

	// etcd's client meets a refused token by logging in and trying again, up to 100
	// times, and does so even if it has no password to log in with.
	var refused atomic.Bool
	opts = append(opts, grpc.OnFinish(func(err error) {
		if wire.Refusal(err) && (refused.Swap(true) || r.client.Password == "") {
			cancel()
		}
	}))
	resp, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte(key), CountOnly: true}, opts...)
	switch {
	case err == nil:
		h := resp.GetHeader()
		return Reading{Answered: true, ClusterID: h.GetClusterId(), Revision: h.GetRevision()}, nil
	case refused.Load():
		return Reading{Answered: true, Refused: true}, nil
	default:
		return Reading{}, rpctypes.Error(err)
	}
}
