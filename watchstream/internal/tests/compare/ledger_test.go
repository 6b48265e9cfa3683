package compare

import (
	"context"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
)

// work is what the members did for one client.
type work struct {
	logins    int
	watchers  int // opened, but for those that are turnedAway
	requests  int // all others but puts, of which a writer that is held up less makes more
	readBytes int

	keepAliveStreams int

	// turnedAway counts the watchers that were asked for from a compacted revision.
	turnedAway int
	// overtaken says that a compaction ended a watcher that etcd had been sending events to.
	overtaken bool
}

// A ledger counts work where it is done, on the members. It tells clients apart by their user agents.
type ledger struct {
	mu   sync.Mutex
	work map[string]work
}

func newLedger() *ledger { return &ledger{work: map[string]work{}} }

const signatureEnd = ";"

func signAs(name string) grpc.DialOption { return grpc.WithUserAgent(name + signatureEnd) }

// An account is one call or stream.
type account struct {
	client  string
	sending map[int64]bool // the watchers that have had events
}

type accountKey struct{}

func (l *ledger) of(c *client) work {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.work[c.name]
}

func (*ledger) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	agent := strings.Join(metadata.ValueFromIncomingContext(ctx, "user-agent"), "")
	name, _, signed := strings.Cut(agent, signatureEnd)
	if !signed {
		name = throughProxy // which makes its own connections
	}
	return context.WithValue(ctx, accountKey{}, &account{client: name, sending: map[int64]bool{}})
}

func (l *ledger) HandleRPC(ctx context.Context, event stats.RPCStats) {
	a := ctx.Value(accountKey{}).(*account)
	l.mu.Lock()
	defer l.mu.Unlock()
	w := l.work[a.client]
	switch event := event.(type) {
	case *stats.InHeader:
		if event.FullMethod == "/etcdserverpb.Lease/LeaseKeepAlive" {
			w.keepAliveStreams++
		}
	case *stats.InPayload:
		w.countRequest(event)
	case *stats.OutPayload:
		w.countResponse(event, a)
	}
	l.work[a.client] = w
}

func (w *work) countRequest(in *stats.InPayload) {
	switch in.Payload.(type) {
	case *pb.AuthenticateRequest:
		w.logins++
	case *pb.PutRequest:
	default:
		w.requests++
	}
}

func (w *work) countResponse(out *stats.OutPayload, a *account) {
	switch resp := out.Payload.(type) {
	case *pb.RangeResponse:
		w.readBytes += out.Length
	case *pb.WatchResponse:
		switch {
		case resp.Created && !resp.Canceled:
			w.watchers++
		case len(resp.Events) > 0:
			a.sending[resp.WatchId] = true
		case resp.CompactRevision != 0 && a.sending[resp.WatchId]:
			w.overtaken = true
		case resp.CompactRevision != 0:
			w.watchers--
			w.turnedAway++
		}
	}
}

func (*ledger) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

func (*ledger) HandleConn(context.Context, stats.ConnStats) {}
