package embedtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest/internal/bubble"
)

// startTimeout is far beyond any healthy start; it turns a hang into an error.
const startTimeout = time.Minute

// lingerTime is how long a cluster in virtual time lets the clock run on after closing. Some of etcd's
// goroutines end only after a timeout, and a bubble takes any that is left for a deadlock.
const lingerTime = time.Minute

// A Cluster is a running etcd cluster and all that it has handed out.
type Cluster struct {
	opts      options
	virtual   bool // it runs in a synctest bubble
	dir       string
	certs     *certs // nil without TLS
	client    *clientv3.Client
	resources resources

	ctx    context.Context // ends when Close begins
	cancel context.CancelFunc
	close  func() error

	lifecycle slowMutex // held while members start or stop
	bootstrap bootstrap // guarded by lifecycle

	mu      sync.Mutex
	members []*Member // voters, then learners; the last may still be starting
}

// Start starts a cluster that closes when the test ends. It fails the test if
// the cluster cannot start or close.
//
// Inside synctest.Test, the cluster runs in that bubble's virtual time, on a
// network in memory. Clients must then come from the cluster, or be made with
// [Cluster.ClientConfig].
func Start(tb testing.TB, opts ...Option) *Cluster {
	tb.Helper()
	c, err := New(opts...)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := c.Close(); err != nil {
			tb.Error(err)
		}
	})
	return c
}

// New starts a cluster and returns when every member serves clients. The
// caller closes it.
func New(opts ...Option) (*Cluster, error) {
	o, err := newOptions(opts)
	if err != nil {
		return nil, fmt.Errorf("embedtest: %w", err)
	}
	dir, err := os.MkdirTemp("", "embedtest-")
	if err != nil {
		return nil, failed("make a data folder", err)
	}
	c := &Cluster{opts: o, virtual: bubble.Inside(), dir: dir, lifecycle: newSlowMutex()}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.close = sync.OnceValue(c.shutDown)
	if err := c.start(); err != nil {
		return nil, errors.Join(failed("start a cluster", err), c.Close())
	}
	return c, nil
}

func (c *Cluster) start() (err error) {
	if _, err := watcherGauge(); err != nil {
		return err
	}
	if c.virtual {
		if err := bubble.Supported(); err != nil {
			return err
		}
	}
	if c.opts.tls {
		if c.certs, err = writeCerts(c.dir); err != nil {
			return err
		}
	}
	if c.opts.jwt {
		if err := c.writeJWTKey(); err != nil {
			return err
		}
	}
	for range c.opts.members {
		if _, err := c.addMember(false); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(c.ctx, startTimeout)
	defer cancel()
	if err := c.change(ctx, func() error { return c.boot(ctx, nil) }); err != nil {
		return err
	}
	c.client, err = c.newClient(reconnectQuickly)
	return err
}

// Close closes every client, link and proxy that the cluster handed out, stops
// its members and removes their data. It waits for no open stream, and closes a
// deadlocked stock client too. If a client's Watcher will not close, Close goes
// on after three seconds and says so. It is idempotent.
func (c *Cluster) Close() error { return c.close() }

func (c *Cluster) shutDown() error {
	c.cancel()
	errs := []error{c.resources.close()}

	c.lifecycle.Lock()
	defer c.lifecycle.Unlock()
	errs = append(errs, c.stopAll(), os.RemoveAll(c.dir))
	for _, m := range c.all() {
		m.releasePorts()
	}
	if c.virtual {
		time.Sleep(lingerTime)
	}
	return failed("close", errors.Join(errs...))
}

// Member returns the member with index i in [Cluster.Members]. It panics if
// there is none.
func (c *Cluster) Member(i int) *Member {
	members := c.Members()
	if i < 0 || i >= len(members) {
		panic(fmt.Sprintf("embedtest: Member(%d) of a cluster of %d; see WithMembers", i, len(members)))
	}
	return members[i]
}

// Members returns the voting members and then the learners, running or not.
func (c *Cluster) Members() []*Member {
	return slices.DeleteFunc(c.all(), func(m *Member) bool { return m.latest.Load() == nil })
}

// Endpoints returns the endpoints of the voting members. Learners are left out
// because they refuse most requests.
func (c *Cluster) Endpoints() []string {
	var endpoints []string
	for _, m := range c.voters() {
		endpoints = append(endpoints, m.Endpoint())
	}
	return endpoints
}

func (c *Cluster) all() []*Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.members)
}

func (c *Cluster) voters() []*Member { return c.all()[:c.opts.members] }

// usable returns an error if the cluster is closed, or on the other side of a bubble's edge.
func (c *Cluster) usable() error {
	if err := checkSide(c.virtual); err != nil {
		return err
	}
	if c.ctx.Err() != nil {
		return errClosed
	}
	return nil
}

// change runs f as the only one that starts or stops members.
func (c *Cluster) change(ctx context.Context, f func() error) error {
	if err := checkSide(c.virtual); err != nil {
		return err
	}
	c.lifecycle.Lock()
	defer c.lifecycle.Unlock()
	if c.ctx.Err() != nil {
		return errClosed
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return f()
}

// failed says what err prevented. It passes nil through.
func failed(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("embedtest: %s: %w", action, err)
}
