// Package members does the I/O for package health, whose comment defines the words used here. It
// sends the checks, keeps the connections, and opens streams on the members that health chooses.
//
// A monitor is the goroutine that does this for one client. It works through one of three networks:
// balanced for a client from NewClient, which has our gRPC balancer; borrowed for a client that was
// built elsewhere; and bare for a WatchClient.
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

// Client opens a Watcher's streams and has their members checked. It is safe for concurrent use.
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

// Tenant is what the monitor needs from a watch stream. Its methods are called with no lock held.
type Tenant interface {
	Status() health.Status
	Obey(health.Order)
	// Readable returns a key that the stream's user may read, and any token that it needs.
	Readable() (key string, token metadata.MD)
	// Unreadable says that the key was refused.
	Unreadable()
}

// Seat is one stream's registration with its client's monitor.
type Seat struct {
	client  *Client
	monitor *monitor
	tenant  Tenant
	record  health.Stream // guarded by monitor.mu
}

// Join registers t with the client's monitor, until [Seat.Leave].
func (c *Client) Join(t Tenant) *Seat {
	s := &Seat{client: c, monitor: c.acquire(), tenant: t}
	s.monitor.seat(s)
	return s
}

// Leave undoes Join. If nothing else uses the monitor, it stops it and waits for its goroutines.
func (s *Seat) Leave() {
	s.monitor.unseat(s)
	s.client.release(s.monitor)
}

// Alert makes the monitor read the stream's status now, and not at the next tick. It never blocks.
func (s *Seat) Alert() { s.monitor.ring() }

// learnerAttempts is how many refusals by a learner, for each endpoint, make a stream give up. It
// applies when there are no checks to show whether a voting member exists.
const learnerAttempts = 8

// OnlyLearners reports whether every endpoint seems to be a learner, so that retrying is useless.
// refusals is how many times in a row a learner has refused the stream.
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
	// Member is the member that serves the stream, and Addr is its address. Each is "" if unknown.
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
