package scenario

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/embedtest/history"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inprocess"
)

// embeddedTimeout bounds a request to a server in this process, which only a fault
// keeps from answering.
const embeddedTimeout = time.Minute

// A rig is the server, the client under test and the instruments of one run.
//
// The scenario's goroutine owns the plain fields. It never calls the client under
// test, which may hang: it starts a goroutine that does, and awaits that.
type rig struct {
	Spec
	progress func(result.Progress)

	// life ends when the rig is dismantled. Watches hang on it rather than on ctx,
	// so that after a hang they are still owed their events.
	life context.Context
	// ctx ends as soon as the verdict cannot be Pass, with the reason as its cause.
	ctx   context.Context
	abort context.CancelCauseFunc
	undo  []func()

	cluster *embedtest.Cluster // nil on a real cluster
	direct  *clientv3.Client   // for writes and reads; it never watches
	history *history.History
	writer  atomic.Pointer[clientv3.KV]
	timeout time.Duration // of a write

	subject clientv3.Watcher // the Watcher under test
	watcher clientv3.Watcher // what the probes watch through: subject, or a gateway to it
	// closeSubject closes subject, or all of a fleet's clients.
	closeSubject func()
	// undelivered, if set, counts what a failed run owes without asking the server,
	// which may be minutes behind with a fleet's logins.
	undelivered func() int

	census      census
	survivor    survival
	record      *record
	probes      *crew
	writers     *crew
	instruments *crew

	signs   atomic.Int64  // grows with every sign of life from the client
	written atomic.Int64  // acknowledged writes
	serving atomic.Uint64 // the member that sent the latest response
	faulty  atomic.Bool   // faults are being injected, which excuse failed writes and silence
	closing atomic.Bool   // subject is being closed, which excuses closed channels

	kept     int      // watches that the scenario keeps open to the end
	breaches []string // a sentence on each limit that the client broke
	run      result.Run
}

func newRig(ctx context.Context, spec Spec, progress func(result.Progress)) *rig {
	r := &rig{Spec: spec, progress: progress, run: result.Run{Client: spec.Client, Transport: spec.Transport}}
	var end context.CancelFunc
	r.life, end = context.WithCancel(context.WithoutCancel(ctx))
	r.onDismantle(end)
	r.closeSubject = func() { _ = r.subject.Close() }
	r.ctx, r.abort = context.WithCancelCause(ctx)
	r.probes, r.writers, r.instruments = newCrew(r), newCrew(r), newCrew(r)
	r.record = newRecord(spec.Parameters.Duration.Duration())
	return r
}

func (r *rig) onDismantle(f func()) { r.undo = append(r.undo, f) }

func (r *rig) dismantle() {
	r.closing.Store(true)
	r.abort(context.Canceled)
	for _, f := range slices.Backward(r.undo) {
		f()
	}
}

// assemble starts or reaches the server, and the instruments.
func (r *rig) assemble(s Scenario) (err error) {
	if r.Target != nil {
		err = r.reachTarget()
	} else {
		err = r.embed(s.cluster)
	}
	if err != nil {
		return err
	}
	var checks []history.Option
	// A member that lags may rightly deliver a write that came before the watch.
	if r.cluster != nil && len(r.cluster.Members()) == 1 {
		checks = append(checks, history.WithStrictOpening())
	}
	ctx, cancel := context.WithTimeout(r.ctx, r.timeout)
	defer cancel()
	if r.history, err = history.New(ctx, r.direct, r.key(""), checks...); err != nil {
		return err
	}
	r.writeVia(r.direct)
	r.record.start()
	r.takeCensus()
	r.guard()
	return nil
}

func (r *rig) embed(opts []embedtest.Option) (err error) {
	if r.cluster, err = embedtest.New(opts...); err != nil {
		return err
	}
	// Its error can only be that a hung client would not close.
	r.onDismantle(func() { _ = r.cluster.Close() })
	r.direct, r.timeout = r.cluster.Client(), embeddedTimeout
	if r.Transport == result.InProcess {
		r.direct = r.cluster.InProcessClient()
	}
	r.census.countEmbedded(r.cluster)
	return nil
}

func (r *rig) reachTarget() (err error) {
	if r.direct, err = r.Target.NewClient(); err != nil {
		return err
	}
	r.onDismantle(func() { _ = r.direct.Close() })
	r.timeout = r.Target.CommandTimeout
	if err := r.census.countTarget(r.ctx, *r.Target); err != nil {
		r.note("The server's watchers were not counted: %v.", err)
	}
	return nil
}

// connect makes the client under test. On an embedded cluster it dials endpoints,
// or all members if there are none.
func (r *rig) connect(endpoints []string, opts ...grpc.DialOption) error {
	cli, err := r.newClient(endpoints, opts)
	if err != nil {
		return err
	}
	r.subject = cli.Watcher
	if r.Client == result.Watchstream && r.Transport == result.TCP {
		if r.subject, err = watchstream.New(cli, r.options()...); err != nil {
			return err
		}
	}
	r.watcher = r.subject
	return nil
}

func (r *rig) options() (opts []watchstream.Option) {
	if r.Parameters.SharedPrefix {
		opts = append(opts, watchstream.WithSharedPrefix(r.key("")))
	}
	if r.Parameters.Standby {
		opts = append(opts, watchstream.WithStandby())
	}
	return opts
}

// newClient leaves closing to the cluster or to the end of the process, since a
// hung client may never return from it.
func (r *rig) newClient(endpoints []string, opts []grpc.DialOption) (*clientv3.Client, error) {
	switch {
	case r.Target != nil:
		return r.Target.NewClient(opts...)
	case r.Transport == result.TCP:
		return r.cluster.NewClient(func(cfg *clientv3.Config) {
			cfg.DialOptions = append(cfg.DialOptions, opts...)
			if len(endpoints) > 0 {
				cfg.Endpoints = endpoints
			}
		})
	case r.Client == result.Watchstream:
		return inprocess.NewClient(r.cluster.Member(0).Server(), r.options()...), nil
	default:
		return r.cluster.InProcessClient(), nil
	}
}

// key gives each run a part of the prefix to itself.
func (r *rig) key(name string) string {
	return fmt.Sprintf("%s%s-%s/%s", r.Parameters.Prefix, r.Client, r.Transport, name)
}

// loadKey is the key of the scenario's watch number i.
func (r *rig) loadKey(i int) string { return r.key(strconv.Itoa(i % r.Parameters.Keys)) }

func (r *rig) writeVia(cli *clientv3.Client) {
	kv := r.history.KV(cli)
	r.writer.Store(&kv)
}

// errExcused is a write that failed because of an injected fault.
var errExcused = errors.New("a write failed during a fault")

// put writes value and returns its revision.
func (r *rig) put(key, value string) (int64, error) {
	faulty, timeout := r.faulty.Load(), r.timeout
	if faulty {
		timeout = faultyWriteTimeout
	}
	// Not r.ctx: a write that was cut short would leave the history in doubt.
	ctx, cancel := context.WithTimeout(r.life, timeout)
	defer cancel()
	resp, err := (*r.writer.Load()).Put(ctx, key, value, clientv3.WithLease(r.Lease))
	switch {
	case err == nil:
		r.written.Add(1)
		return resp.Header.GetRevision(), nil
	case faulty || r.faulty.Load():
		return 0, errExcused
	case errors.Is(err, context.DeadlineExceeded):
		return 0, fmt.Errorf("the server did not answer a write within %v", timeout)
	default:
		return 0, fmt.Errorf("the server refused a write: %w", err)
	}
}

// breach fails the run, and lets it go on to measure the rest.
func (r *rig) breach(sentence string) { r.breaches = append(r.breaches, sentence) }

func (r *rig) note(format string, args ...any) {
	r.run.Notes = append(r.run.Notes, fmt.Sprintf(format, args...))
}
