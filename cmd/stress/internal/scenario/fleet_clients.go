package scenario

import (
	"context"
	"crypto/rand"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

const fleetUser = "fleet"

// A fleet is many clients, each with its own connections and one watch of the same key.
type fleet struct {
	rig         *rig
	newClient   func(clientv3.Config) (*clientv3.Client, error)
	clients     []fleetClient
	connections dialer

	latest    atomic.Pointer[lastWrite]
	loginTime time.Duration // what it took all clients to log in and open their watches
	figures   result.Fleet
}

// A fleetClient is what is known of one client.
type fleetClient struct {
	meter
	client   atomic.Pointer[clientv3.Client]
	received atomic.Int64  // the revision of its latest event
	member   atomic.Uint64 // who sent that event
}

func newFleet(r *rig) *fleet {
	f := &fleet{rig: r, newClient: clientv3.New, clients: make([]fleetClient, r.Parameters.Clients)}
	if r.Client == result.Watchstream {
		f.newClient = func(cfg clientv3.Config) (*clientv3.Client, error) { return watchstream.NewClient(cfg) }
	}
	f.latest.Store(new(lastWrite))
	r.run.Fleet, r.undelivered = &f.figures, f.behind
	return f
}

func (f *fleet) key() string { return f.rig.key("fleet") }

// connect logs every client in and opens its watch.
func (f *fleet) connect() error {
	r, password := f.rig, rand.Text()
	ctx, cancel := context.WithTimeout(r.ctx, r.timeout)
	defer cancel()
	if err := r.cluster.AddUser(ctx, fleetUser, password, r.key("")); err != nil {
		return err
	}
	r.kept = len(f.clients) - 1 // one takes the place of the surviving watch
	r.closeSubject = sync.OnceFunc(f.close)
	r.onDismantle(r.closeSubject)
	r.instruments.repeat(minSlice, func(time.Duration) error {
		r.record.fleet(f.sum(loginsOf), f.overdue())
		return nil
	})

	// A fleet starts by and by. More logins at a time would only queue for the processors.
	turns := make(chan struct{}, runtime.GOMAXPROCS(0))
	return r.open(len(f.clients), func(i int) {
		turns <- struct{}{}
		defer func() { <-turns }()
		if r.ctx.Err() != nil {
			return
		}
		if err := f.join(&f.clients[i], password); err != nil {
			r.abort(fmt.Errorf("a client could not log in: %w", err))
		}
	})
}

func (f *fleet) join(c *fleetClient, password string) error {
	r := f.rig
	cli, err := f.newClient(clientv3.Config{
		Context:     r.life,
		Endpoints:   r.cluster.Endpoints(),
		Username:    fleetUser,
		Password:    password,
		DialTimeout: r.timeout,
		DialOptions: append(c.dialOptions(), grpc.WithContextDialer(f.connections.dial)),
		Logger:      zap.NewNop(),
	})
	if err != nil {
		return err
	}
	c.client.Store(cli)
	r.followOn(r.life, cli.Watcher, f.key(), func(resp clientv3.WatchResponse) {
		if rev := lastRevision(resp); rev > 0 {
			c.member.Store(resp.Header.GetMemberId())
			c.received.Store(rev)
		}
	})
	return nil
}

func (f *fleet) close() {
	var closing sync.WaitGroup
	for i := range f.clients {
		if cli := f.clients[i].client.Load(); cli != nil {
			closing.Go(func() { _ = cli.Close() }) // its error says only that a watch was open
		}
	}
	closing.Wait()
}

// write makes the event that every watch is to get next.
func (f *fleet) write() error {
	began := f.rig.record.now()
	rev, err := f.rig.put(f.key(), stamp(began))
	if err == nil {
		f.latest.Store(&lastWrite{rev, began})
	}
	return err
}

// behind counts the watches that lack the latest write.
func (f *fleet) behind() int {
	rev := f.latest.Load().rev
	return f.count(func(c *fleetClient) bool { return c.received.Load() < rev })
}

// overdue is the age of the latest write if a watch lacks it, and otherwise zero.
func (f *fleet) overdue() time.Duration {
	if f.behind() == 0 {
		return 0
	}
	began := f.latest.Load().began
	return f.rig.record.now() - began
}

func (f *fleet) servedBy(m *embedtest.Member) int {
	id := m.ID()
	return f.count(func(c *fleetClient) bool { return c.member.Load() == id })
}

func (f *fleet) count(matches func(*fleetClient) bool) (n int) {
	for i := range f.clients {
		if matches(&f.clients[i]) {
			n++
		}
	}
	return n
}

func (f *fleet) sum(of func(*meter) int64) (n int) {
	for i := range f.clients {
		n += int(of(&f.clients[i].meter))
	}
	return n
}

func requestsOf(m *meter) int64  { return m.requests.Load() }
func loginsOf(m *meter) int64    { return m.logins.Load() }
func loggingInOf(m *meter) int64 { return m.loggingIn.Load() }
