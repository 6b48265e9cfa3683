package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
)

const (
	widePrefix = "/wide/"
	busyKey    = widePrefix + "busy"
	floodKey   = widePrefix + "flood"
	idleKey    = "/idle"
	largeKey   = "/large"

	writersPrefix = "/writers/"

	leaseTTL      = 10 * time.Second
	callTimeout   = 30 * time.Second
	callInterval  = time.Second
	writeInterval = 400 * time.Millisecond
	slowReadTime  = 2 * time.Second
)

// A client runs the workload, and records what it saw.
type client struct {
	name    string
	etcd    *clientv3.Client
	now     func() time.Duration
	running sync.WaitGroup

	watches []*watch
	lease   *lease
	// lasting is the session of the locks that are taken as calls. It outlives any fault.
	lasting *concurrency.Session
	serial  atomic.Int64

	mu    sync.Mutex
	calls []call
}

// A subject is what a watch is opened on, and how it is read.
type subject struct {
	key            string
	prefix, prevKV bool
	slow           bool
}

// subjects has the widest watch first, so that it is open when those inside it begin.
var subjects = []subject{
	{key: widePrefix, prefix: true},
	{key: widePrefix + "quiet/1"},
	{key: widePrefix + "quiet/2"},
	{key: widePrefix + "quiet/3"},
	{key: widePrefix + "quiet/4"},
	{key: widePrefix + "quiet/5"},
	{key: busyKey},
	{key: busyKey, slow: true},
	{key: idleKey, prevKV: true},
}

func watchedKeys() []string {
	var keys []string
	for _, s := range subjects {
		if !s.prefix && !s.slow {
			keys = append(keys, s.key)
		}
	}
	return keys
}

func (s subject) covers(key string) bool {
	return key == s.key || (s.prefix && strings.HasPrefix(key, s.key))
}

func (s subject) String() string {
	if s.slow {
		return "the slowly read watch of " + s.key
	}
	return "the watch of " + s.key
}

// A watch is the record of one subject on one client.
type watch struct {
	subject
	hurry chan struct{} // closed when a slow reader is to read the rest
	done  chan struct{}

	events   []event // all but the last
	complete bool    // it delivered the last event
	err      error
	ended    time.Duration
}

var errClosedSilently = errors.New("the channel closed with no error")

func (c *client) openWatches(ctx context.Context, t *testing.T, member uint64) {
	for _, s := range subjects {
		opts := []clientv3.OpOption{clientv3.WithCreatedNotify()}
		if s.prefix {
			opts = append(opts, clientv3.WithPrefix())
		}
		if s.prevKV {
			opts = append(opts, clientv3.WithPrevKV())
		}
		responses := c.etcd.Watch(ctx, s.key, opts...)
		created := <-responses
		require.NoError(t, created.Err())
		require.Equal(t, member, created.Header.MemberId, "%s must start at home", c.name)

		w := &watch{subject: s, hurry: make(chan struct{}), done: make(chan struct{})}
		c.watches = append(c.watches, w)
		c.running.Go(func() {
			defer close(w.done)
			w.read(ctx, responses)
			w.ended = c.now()
		})
	}
}

func (w *watch) read(ctx context.Context, responses clientv3.WatchChan) {
	for resp := range responses {
		w.err = cmp.Or(w.err, resp.Err())
		for _, e := range resp.Events {
			text, _, _ := strings.Cut(string(e.Kv.Value), " ")
			if label(text) == last {
				w.complete = true
				return
			}
			w.events = append(w.events, event{string(e.Kv.Key), e.Kv.ModRevision, label(text)})
		}
		if w.slow {
			select {
			case <-time.After(slowReadTime):
			case <-w.hurry:
			}
		}
	}
	if w.err == nil && ctx.Err() == nil {
		w.err = errClosedSilently
	}
}

// A lease is the record of a session that holds a lock throughout.
type lease struct {
	lockKey string
	session *concurrency.Session

	mu         sync.Mutex
	renewed    time.Duration
	longestGap time.Duration // between renewals
	concluded  bool
	lost       bool
}

func (c *client) openSessions(ctx context.Context, t *testing.T) {
	open := func(ttl time.Duration) *concurrency.Session {
		session, err := concurrency.NewSession(c.etcd, concurrency.WithContext(ctx), concurrency.WithTTL(int(ttl.Seconds())))
		require.NoError(t, err)
		return session
	}
	c.lasting = open(time.Hour)
	session := open(leaseTTL)
	lock := concurrency.NewMutex(session, "/held/"+c.name)
	require.NoError(t, lock.Lock(ctx))
	renewals, err := c.etcd.KeepAlive(ctx, session.Lease())
	require.NoError(t, err)

	c.lease = &lease{lockKey: lock.Key(), session: session}
	c.running.Go(func() {
		for range renewals {
			c.lease.renew(c.now())
		}
	})
}

func (l *lease) renew(now time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.concluded {
		l.longestGap, l.renewed = max(l.longestGap, now-l.renewed), now
	}
}

func (l *lease) conclude(now time.Duration, lockExists bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.longestGap = max(l.longestGap, now-l.renewed)
	l.concluded, l.lost = true, !lockExists || l.session.Ctx().Err() != nil
}

// A call is the record of one request, or of taking one lock.
type call struct {
	name         string
	began, ended time.Duration
	err          error

	// Only a write has these.
	key   string
	wrote int
}

func (c *client) call(ctx context.Context, record call, send func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	record.began = c.now()
	record.err = send(ctx)
	record.ended = c.now()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls = append(c.calls, record)
	return record.err
}

// makeCalls starts reads and locks on the clock, so that every client makes them at the same moments.
func (c *client) makeCalls(ctx context.Context, lasts time.Duration) {
	var calling sync.WaitGroup
	until := c.now() + lasts
	calling.Go(func() { c.writeInOrder(ctx, until) })
	for c.now() < until {
		calling.Go(func() { c.read(ctx, busyKey) })
		calling.Go(func() { c.lock(ctx) })
		time.Sleep(callInterval)
	}
	calling.Wait()
}

func (c *client) lockNames(ctx context.Context) {
	var locking sync.WaitGroup
	for range 6 {
		locking.Go(func() { c.lock(ctx) })
	}
	locking.Wait()
}

func (c *client) readLarge(ctx context.Context) { c.read(ctx, largeKey) }

func (c *client) read(ctx context.Context, key string) {
	_ = c.call(ctx, call{name: "a read of " + key}, func(ctx context.Context) error {
		_, err := c.etcd.Get(ctx, key)
		return err
	})
}

func (c *client) lock(ctx context.Context) {
	_ = c.call(ctx, call{name: "a lock"}, concurrency.NewMutex(c.lasting, c.newKey("/locks/")).Lock)
}

// writeInOrder writes rising numbers to a key of its own, one at a time, and goes on after an error.
// So if the key ends up below the last acknowledged number, an old write has landed over a newer one.
func (c *client) writeInOrder(ctx context.Context, until time.Duration) {
	key := c.newKey(writersPrefix)
	for n := 1; c.now() < until+callTimeout; n++ {
		err := c.call(ctx, call{name: "a write", key: key, wrote: n}, func(ctx context.Context) error {
			_, err := c.etcd.Put(ctx, key, strconv.Itoa(n))
			return err
		})
		if err == nil && c.now() >= until {
			return
		}
		time.Sleep(writeInterval)
	}
}

func (c *client) newKey(prefix string) string {
	return fmt.Sprintf("%s%s/%d", prefix, c.name, c.serial.Add(1))
}
