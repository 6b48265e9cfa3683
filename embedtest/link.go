package embedtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/embedtest/internal/memnet"
)

// A Link is a TCP relay that stands for the network between clients and one
// endpoint. It passes bytes unread, so TLS goes through. Its buffers are
// bounded: a receiver that stops reading stops the sender.
type Link struct {
	scheme   string // with its "://", or empty
	target   string
	listener net.Listener
	faults   setting[linkFaults]
	running  sync.WaitGroup

	mu     sync.Mutex
	relays map[*relay]struct{} // nil once closed
}

type linkFaults struct {
	delay      time.Duration
	rate       int
	blackholed bool
	accepted   int // connections so far, which numbers them from 1
	frozen     int // connections up to this number pass nothing
}

// A relay is one connection through a link.
type relay struct {
	client halfCloser
	number int
	cancel context.CancelFunc
}

// NewLink starts a link to target, a loopback "host:port" that may start with
// "http://" or "https://". The caller closes it.
func NewLink(target string) (*Link, error) {
	scheme, addr, err := parseLoopback(target)
	if err != nil {
		return nil, fmt.Errorf("embedtest: link to %q: %w", target, err)
	}
	if err := checkSide(memnet.Owns(addr)); err != nil {
		return nil, fmt.Errorf("embedtest: link to %q: %w", target, err)
	}
	listener, err := Listen()
	if err != nil {
		return nil, fmt.Errorf("embedtest: link to %q: %w", target, err)
	}
	l := &Link{scheme: scheme, target: addr, listener: listener, relays: map[*relay]struct{}{}}
	l.running.Go(l.accept)
	return l, nil
}

func parseLoopback(target string) (scheme, addr string, err error) {
	addr = target
	for _, s := range []string{"http://", "https://"} {
		if rest, ok := strings.CutPrefix(target, s); ok {
			scheme, addr = s, strings.TrimSuffix(rest, "/")
		}
	}
	if memnet.Owns(addr) {
		return scheme, addr, nil
	}
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		return "", "", errors.New("want host:port, with or without http:// or https://")
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return "", "", errors.New("the port must be a number from 1 to 65535")
	}
	if host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return "", "", errors.New("the host must be a loopback address")
	}
	return scheme, addr, nil
}

// Endpoint is the address that clients dial, with the target's scheme if it
// had one.
func (l *Link) Endpoint() string { return l.scheme + l.listener.Addr().String() }

// SetDelay delays bytes in each direction, so a round trip takes twice oneWay.
// Delays overlap: up to 16 MiB are in flight each way. Zero or less ends it.
func (l *Link) SetDelay(oneWay time.Duration) {
	l.faults.update(func(f *linkFaults) { f.delay = oneWay })
}

// SetRate limits each direction of each connection. Zero or less is no limit.
func (l *Link) SetRate(bytesPerSecond int) {
	l.faults.update(func(f *linkFaults) { f.rate = bytesPerSecond })
}

// Blackhole leaves current and new connections open but passes nothing, not
// even their closing, until [Link.Heal].
func (l *Link) Blackhole() {
	l.faults.update(func(f *linkFaults) { f.blackholed = true })
}

// Freeze is [Link.Blackhole] for the current connections only, as when a NAT
// entry expires. New connections work.
func (l *Link) Freeze() {
	l.faults.update(func(f *linkFaults) { f.frozen = f.accepted })
}

// Heal ends [Link.Blackhole] and [Link.Freeze]. Bytes that were held back
// arrive, as TCP's retransmissions would. The delay and the rate stay.
func (l *Link) Heal() {
	l.faults.update(func(f *linkFaults) { f.blackholed, f.frozen = false, 0 })
}

// Drop closes the current connections and discards the bytes in flight. New
// connections work.
func (l *Link) Drop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for r := range l.relays {
		r.drop()
	}
}

// Close drops all connections and stops listening. It is idempotent.
func (l *Link) Close() error {
	defer l.running.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.relays == nil {
		return nil
	}
	for r := range l.relays {
		r.drop()
	}
	l.relays = nil
	return l.listener.Close()
}

func (l *Link) closed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.relays == nil
}

func (r *relay) drop() {
	r.cancel()
	_ = r.client.Close()
}

func (l *Link) accept() {
	for {
		client, err := l.listener.Accept()
		switch {
		case err == nil:
			l.admit(client.(halfCloser))
		case errors.Is(err, net.ErrClosed):
			return
		default: // out of file descriptors, which may pass
			time.Sleep(pollInterval)
		}
	}
}

func (l *Link) admit(client halfCloser) {
	ctx, cancel := context.WithCancel(context.Background())
	r := &relay{client: client, cancel: cancel}
	l.faults.update(func(f *linkFaults) {
		f.accepted++
		r.number = f.accepted
	})

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.relays == nil {
		r.drop()
		return
	}
	l.relays[r] = struct{}{}
	l.running.Go(func() {
		l.serve(ctx, r)
		r.drop()
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.relays, r)
	})
}

func (l *Link) serve(ctx context.Context, r *relay) {
	current := func() (shape, <-chan struct{}) {
		f, changed := l.faults.get()
		return shape{delay: f.delay, rate: f.rate, held: f.blackholed || r.number <= f.frozen}, changed
	}
	up, down := newLine(current), newLine(current)

	// A black hole hides the client from the target, and a dead target from the client.
	if _, err := up.await(ctx, time.Time{}, time.Time{}); err != nil {
		return
	}
	conn, err := Dial(ctx, l.target)
	if err != nil {
		return
	}
	server := conn.(halfCloser)
	hangUp := func() { _ = server.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()

	var copying sync.WaitGroup
	copying.Go(func() { fill(ctx, up, r.client) })
	copying.Go(func() { fill(ctx, down, server) })
	copying.Go(func() { r.drain(ctx, up, server) })
	copying.Go(func() { r.drain(ctx, down, r.client) })
	copying.Wait()
}

// fill puts what src sends on the line, and then its end.
func fill(ctx context.Context, l *line, src net.Conn) {
	buf := make([]byte, minLineBytes)
	for {
		n, err := src.Read(buf)
		if n > 0 && l.put(ctx, bytes.Clone(buf[:n])) != nil {
			return
		}
		if err != nil {
			_ = l.put(ctx, nil) // fails only if the relay is dropped anyway
			return
		}
	}
}

// drain passes the line on to dst. At its end only that direction closes, so
// that an answer on its way back still arrives.
func (r *relay) drain(ctx context.Context, l *line, dst halfCloser) {
	if l.deliver(ctx, dst) != nil || dst.CloseWrite() != nil {
		r.drop()
	}
}
