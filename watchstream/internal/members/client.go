// Package members does the I/O for package health: it runs the checks, keeps the
// connections, opens streams where health wants them, and is the balancer behind NewClient.
package members

import (
	"context"
	"errors"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
)

// Timing is the part of a Watcher's options that health follows.
type Timing struct {
	StallTimeout, CursorRefresh time.Duration
}

// Client is a Watcher's way to its cluster. It is safe for concurrent use.
type Client struct {
	key        monitorKey
	reach      health.Reach
	newNetwork func(*monitor) network
	// streamOptions are the call options of a watch stream.
	streamOptions []grpc.CallOption
}

// Watchers of the same client, with the same timing, share one monitor. So a program that
// makes a Watcher for each watch costs etcd no more checks than one that does not.
type monitorKey struct {
	conn *grpc.ClientConn
	bare *Client // in place of conn
	Timing
}

var monitors = struct {
	sync.Mutex
	running map[monitorKey]*monitor
}{running: make(map[monitorKey]*monitor)}

// acquire returns the client's monitor, which runs until every acquire has had its release.
func (c *Client) acquire() *monitor {
	monitors.Lock()
	defer monitors.Unlock()
	m := monitors.running[c.key]
	if m == nil {
		m = startMonitor(c)
		monitors.running[c.key] = m
	}
	m.users++
	return m
}

func (c *Client) release(m *monitor) {
	if c.lastUser(m) {
		m.stop()
	}
}

func (c *Client) lastUser(m *monitor) bool {
	monitors.Lock()
	defer monitors.Unlock()
	if m.users--; m.users == 0 {
		delete(monitors.running, c.key)
	}
	return m.users == 0
}

// Tenant is a stream, as the monitor sees it. Its methods are called with no lock held.
type Tenant interface {
	Status() health.Status
	Obey(health.Order)
	// Readable returns a key that the stream's user may read, and any token that it needs.
	Readable() (key string, token metadata.MD)
	// Unreadable says that the key was refused.
	Unreadable()
}

// Seat is a stream's place in its client's health.
type Seat struct {
	client  *Client
	monitor *monitor
	tenant  Tenant
	record  health.Stream // guarded by monitor.mu
}

// Join has the client's health look after t, until [Seat.Leave].
func (c *Client) Join(t Tenant) *Seat {
	s := &Seat{client: c, monitor: c.acquire(), tenant: t}
	s.monitor.seat(s)
	return s
}

// Leave ends the monitor with its last stream, and then waits for its goroutines.
func (s *Seat) Leave() {
	s.monitor.unseat(s)
	s.client.release(s.monitor)
}

// Alert has the stream's status looked at now, and not at the next tick. It never blocks.
func (s *Seat) Alert() { s.monitor.ring() }

// learnerAttempts is how often a learner is met before giving up, where no check can show
// whether there is another member.
const learnerAttempts = 8

// OnlyLearners reports whether it is no use to try again, after a learner has refused the
// stream that many times in a row.
func (s *Seat) OnlyLearners(refusals int) bool {
	n := len(s.monitor.network.endpoints())
	if n == 0 || s.client.key.StallTimeout == 0 {
		return n == 1 || refusals >= learnerAttempts*max(1, n)
	}
	return n == 1 || s.monitor.route.Load().OnlyLearners
}

// Link is an open gRPC stream.
type Link struct {
	pb.Watch_WatchClient
	// Member is where it leads, and Addr the address there. Either is "" if it is not known.
	Member health.ID
	Addr   string
}

// opening is a request for a stream.
type opening struct {
	// home is the member to open it on, or "" for any.
	home health.ID
	// login is set unless the client's token is known to work.
	login   bool
	options []grpc.CallOption
}

// Home returns the member that a new stream belongs on, or "" if any will do.
func (s *Seat) Home() health.ID { return s.monitor.route.Load().Home }

// Open opens a stream that lasts until ctx ends, on home if it can. Set staleToken if etcd
// has refused the client's token.
func (s *Seat) Open(ctx context.Context, home health.ID, staleToken bool) (Link, error) {
	route := s.monitor.route.Load()
	o := opening{home: home, login: staleToken || home != route.Home || !route.TokenWorks, options: s.client.streamOptions}
	link, err := s.monitor.network.open(ctx, o)
	if err == nil && link.Watch_WatchClient == nil {
		err = errors.New("watchstream: the WatchClient returned neither a stream nor an error")
	}
	return link, err
}
