package contract

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// eventMeter counts the events that arrive on a stream.
type eventMeter struct {
	grpc.ClientStream
	events *atomic.Int64
}

func (m eventMeter) RecvMsg(msg any) error {
	err := m.ClientStream.RecvMsg(msg)
	if resp, ok := msg.(*pb.WatchResponse); ok && err == nil {
		m.events.Add(int64(len(resp.Events)))
	}
	return err
}

// trafficAfterOutage has the riders of a shared prefix miss revisions, of which they want those that
// wanted picks. It returns how many events etcd sent for each that was missed. For the stock client
// that is 1.
func trafficAfterOutage(t *testing.T, bytesPerSecond, revisions int, wanted func(i int) bool) float64 {
	const riders = 520
	c := embedtest.Start(t)
	link := newLink(t, c.Member(0).Endpoint())
	var sent atomic.Int64
	meter := grpc.WithChainStreamInterceptor(func(
		ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
	) (grpc.ClientStream, error) {
		stream, err := open(ctx, desc, conn, method, opts...)
		return eventMeter{stream, &sent}, err
	})
	metered := func(cfg *clientv3.Config) { cfg.DialOptions = append(cfg.DialOptions, meter) }
	_, w := connect(t, c, append(via(link.Endpoint()), metered), watchstream.WithSharedPrefix("/p/"))
	watches := make([]clientv3.WatchChan, riders)
	inParallel(riders, func(i int) { watches[i] = w.Watch(t.Context(), fmt.Sprint("/p/", i)) })

	link.Blackhole()
	link.Drop()
	store, missed := c.Member(0).Server().KV(), 0 // written to directly, as raft would take many seconds
	for i := range revisions {
		key := "/other"
		if wanted(i) {
			key, missed = "/p/unwatched", missed+1
		}
		store.Put([]byte(key), nil, 0)
	}
	last := store.Put([]byte("/p/0"), nil, 0)
	link.SetRate(bytesPerSecond)
	link.Heal()
	expect(t, watches[0], last)
	link.SetRate(0)
	awaitFeeds(t, w, 1)
	expect(t, watches[0], put(t, c.Client(), "/p/0", ""))
	return float64(sent.Load()) / float64(missed)
}

func TestASharedPrefixThatIsBehindOnASlowLinkIsSentItsHistoryOnce(t *testing.T) {
	t.Parallel()
	// The link must be slower than etcd's passes even on a busy machine.
	require.Less(t, trafficAfterOutage(t, 40_000, 7000, func(int) bool { return true }), 1.01)
}

func TestALullInASharedPrefixDoesNotMultiplyTheHistoryAfterIt(t *testing.T) {
	t.Parallel()
	const revisions = 20_000
	require.Less(t, trafficAfterOutage(t, 0, revisions, func(i int) bool { return i < 1000 || i > revisions-1000 }), 3.1)
}
