package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
)

// An endpoint is one address for the length of one check.
type endpoint struct {
	address     string
	target      target.Config
	dialOptions []grpc.DialOption

	client *clientv3.Client // nil without a connection
	token  atomic.Pointer[string]
	watch  *watch // nil if none was opened

	server                  server
	cluster, member, leader uint64
	version                 string
	leaderless, learner     bool
	// members is its member list, if it was asked for one.
	members []*pb.Member
	// quorumRevision is that of its quorum read, or zero if it answered none.
	quorumRevision int64
	readTime       time.Duration

	behind              *int64
	openTime, eventTime *result.Millis
	notes               []string
	// stall is the first wait that ran out. It becomes a failure when its cause is known.
	stall   *stall
	failure *failure
}

func (e *endpoint) conn() *grpc.ClientConn { return e.client.ActiveConnection() }

func (e *endpoint) close() {
	if e.watch != nil {
		e.watch.close()
	}
	if e.client != nil {
		_ = e.client.Close()
	}
}

// signed adds the token of the endpoint's own login, so that none goes to another cluster.
func (e *endpoint) signed(ctx context.Context) context.Context {
	token := e.token.Load()
	if token == nil {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, *token)
}

// open is the first step. The watch that it opens lasts as long as life.
func (e *endpoint) open(ctx, life context.Context, prefix string) {
	if !e.enter(ctx) {
		return
	}
	// None of these waits for another: a member that answers no read may still deliver events.
	var status *pb.StatusResponse
	var read *pb.ResponseHeader
	var readErr, watchErr error
	var calls sync.WaitGroup
	began := time.Now()
	calls.Go(func() { status, _ = e.status(ctx) }) // some releases answer only root
	calls.Go(func() {
		read, readErr = e.quorumRead(ctx, prefix)
		e.readTime = time.Since(began)
	})
	calls.Go(func() {
		if e.watch, watchErr = e.openWatch(ctx, life, prefix, 0); watchErr == nil {
			e.openTime = new(result.InMillis(time.Since(began)))
		}
	})
	calls.Wait()

	e.identify(read)
	e.takeStatus(status)
	e.quorumRevision = read.GetRevision()
	e.record(watchErr, opening, began)
	e.record(readErr, reading, began)
}

// enter connects, finds out what kind of server answers, and logs in. It reports whether all went well.
func (e *endpoint) enter(ctx context.Context) bool {
	began := time.Now()
	var err error
	if e.client, err = e.target.Connect(ctx, e.dialOptions...); err != nil {
		e.failure = connectFailure(err)
		return false
	}
	// The probe comes first, because a member without a leader takes no login.
	answer, err := retry(ctx, func() (*pb.WatchResponse, error) { return e.probe(clientv3.WithRequireLeader(ctx)) })
	if err != nil {
		e.learner = is(err, rpctypes.ErrGRPCNotSupportedForLearner)
		if is(err, rpctypes.ErrGRPCNoLeader) {
			answer, _ = e.probe(ctx) // only to learn which member it is
		}
		e.identify(answer.GetHeader())
		if !e.learner {
			e.record(err, opening, began)
		}
		return false
	}
	e.server = serverOf(answer)
	e.identify(answer.GetHeader())

	began = time.Now()
	err = e.logIn(ctx)
	e.record(err, loggingIn, began)
	return err == nil
}

func (e *endpoint) logIn(ctx context.Context) error {
	if e.target.User == "" {
		return nil
	}
	resp, err := retry(ctx, func() (*pb.AuthenticateResponse, error) {
		return pb.NewAuthClient(e.conn()).Authenticate(ctx, &pb.AuthenticateRequest{Name: e.target.User, Password: e.target.Password})
	})
	if is(err, rpctypes.ErrGRPCAuthNotEnabled) {
		return nil
	}
	if err == nil {
		e.token.Store(&resp.Token)
	}
	return err
}

func (e *endpoint) status(ctx context.Context) (*pb.StatusResponse, error) {
	return pb.NewMaintenanceClient(e.conn()).Status(e.signed(ctx), &pb.StatusRequest{})
}

func (e *endpoint) quorumRead(ctx context.Context, key string) (*pb.ResponseHeader, error) {
	resp, err := retrySigned(ctx, e, func() (*pb.RangeResponse, error) {
		return pb.NewKVClient(e.conn()).Range(e.signed(ctx), &pb.RangeRequest{Key: []byte(key), CountOnly: true})
	})
	return resp.GetHeader(), err
}

// identify keeps the first ids that it is given. Behind a proxy, each answer may be another member's.
func (e *endpoint) identify(header *pb.ResponseHeader) {
	e.cluster = cmp.Or(e.cluster, header.GetClusterId())
	e.member = cmp.Or(e.member, header.GetMemberId())
}

func (e *endpoint) takeStatus(status *pb.StatusResponse) {
	if status == nil {
		return
	}
	e.identify(status.GetHeader())
	e.version, e.leader = status.GetVersion(), status.GetLeader()
	for _, problem := range status.GetErrors() {
		if problem != rpctypes.ErrNoLeader.Error() {
			e.note(fmt.Sprintf("Reports %q.", problem))
		}
	}
}

// record keeps the first thing to go wrong, and prefers an answer to the lack of one.
func (e *endpoint) record(err error, during step, began time.Time) {
	switch {
	case err == nil || e.failure != nil:
	case !timedOut(err):
		e.failure = e.failureOf(err, during)
		e.leaderless = e.failure.cause == result.NoLeader
	case e.stall == nil:
		e.stall = &stall{during, time.Since(began)}
	}
}

func connectFailure(err error) *failure {
	fault, ok := errors.AsType[*target.ConnectError](err)
	switch {
	case ok && fault.Silent:
		return &failure{result.Silent, "is silent: " + err.Error()}
	case ok && fault.Certificate:
		return &failure{result.Certificate, "has a problem with TLS or a certificate: " + err.Error()}
	default:
		return &failure{result.Unreachable, "is unreachable: " + err.Error()}
	}
}

func (e *endpoint) row() result.Endpoint {
	row := result.Endpoint{
		Endpoint: e.address, Verdict: result.Pass, Notes: e.allNotes(),
		Cluster: hex(e.cluster), Member: hex(e.member), Leader: hex(e.leader), Version: e.version,
		Behind: e.behind, Open: e.openTime, Event: e.eventTime,
	}
	if e.leaderless {
		row.Leader = "none"
	}
	switch {
	case e.failure != nil:
		row.Verdict, row.Cause, row.Reason = result.Fail, e.failure.cause, e.sentence()
	case e.learner:
		row.Verdict = result.Skipped
	}
	return row
}

func (e *endpoint) sentence() string { return e.address + " " + e.failure.predicate + "." }

func hex(id uint64) string {
	if id == 0 {
		return ""
	}
	return strconv.FormatUint(id, 16)
}
