package members

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// anyKey is read when we know no key that the user may read. A refusal is then as good as an
// answer, because etcd waits for the quorum before it checks the permission.
const anyKey = "watchstream-check"

// check is a [health.Check] that has yet to be answered.
type check struct {
	health.Check
	monitor *monitor
	tenant  Tenant // if not nil, it supplies the key to read
}

// explorer is a check that is sent only to see where it goes.
var explorer = check{Check: health.Check{Kind: health.Ping, Limit: time.Second}}

func (c check) answer(a health.Answer) {
	if a.Outcome == health.Refused && c.tenant != nil {
		c.tenant.Unreadable()
	}
	c.monitor.tell(func(h *health.Health) { h.Answer(c.Check, a) })
}

// send makes one attempt, which etcd's client neither repeats nor logs.
func (c check) send(ctx context.Context, conn *grpc.ClientConn, opts ...grpc.CallOption) health.Answer {
	ctx, cancel := context.WithTimeout(ctx, c.Limit)
	defer cancel()
	key := anyKey
	if c.tenant != nil {
		readable, token := c.tenant.Readable()
		key, ctx = cmp.Or(readable, anyKey), metadata.NewOutgoingContext(ctx, token)
	}
	ctx = clientv3.WithRequireLeader(ctx)
	opts = slices.Concat(clientcompat.NoRetry(), opts, []grpc.CallOption{grpc.WaitForReady(false)})

	began := time.Now()
	h, err := request(ctx, conn, c.Check, key, opts)
	return health.Answer{Outcome: outcome(err), ClusterID: h.GetClusterId(), Revision: h.GetRevision(), Took: time.Since(began)}
}

func request(ctx context.Context, conn *grpc.ClientConn, c health.Check, key string, opts []grpc.CallOption) (*pb.ResponseHeader, error) {
	switch c.Kind {
	case health.Local:
		// A member answers an empty transaction by itself, and it needs no permission.
		resp, err := pb.NewKVClient(conn).Txn(ctx, &pb.TxnRequest{}, opts...)
		return resp.GetHeader(), err
	case health.Quorum, health.Past:
		resp, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{
			Key: []byte(key), RangeEnd: []byte(wire.OnlyKey(key)), CountOnly: true,
			Revision: c.Revision, Serializable: c.Kind == health.Past,
		}, opts...)
		return resp.GetHeader(), err
	default:
		// etcd checks for a leader before it serves any call, and this call needs no token.
		_, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{}, opts...)
		return nil, err
	}
}

func outcome(err error) health.Outcome {
	switch code := wire.Code(err); {
	case err == nil:
		return health.Answered
	case errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader):
		return health.NoLeader
	case errors.Is(rpctypes.Error(err), rpctypes.ErrCompacted):
		return health.Compacted
	case wire.FromLearner(err):
		return health.IsLearner
	case code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.Canceled:
		return health.Failed
	default:
		return health.Refused
	}
}
