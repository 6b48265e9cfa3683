// Package memnet is a network in memory, for code in a testing/synctest bubble. A goroutine that
// waits on a real socket stops the bubble's clock. One that waits here does not.
//
// Addresses look like those of TCP on loopback, but their ports are above 65535. So code that
// dials one on the real network fails at once, and can reach nobody else's server.
package memnet

import (
	"context"
	"math"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// latency is the time that bytes take to arrive. Without it, a loop that retries a call at once
// would never let the clock advance.
const latency = 100 * time.Microsecond

// All bubbles share one space of addresses, in which no port is used twice.
var (
	portsUsed atomic.Int64

	mu        sync.Mutex
	listeners = make(map[string]*listener)
)

// NewAddr returns an address that nobody else has. It refuses connections until [Listen].
func NewAddr() string { return newAddr().String() }

func newAddr() *net.TCPAddr { return tcpAddr(math.MaxUint16 + int(portsUsed.Add(1))) }

func tcpAddr(port int) *net.TCPAddr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port} }

// Owns reports whether addr is an address of this network.
func Owns(addr string) bool { return parse(addr) != nil }

// parse returns nil unless addr is an address of this network.
func parse(addr string) *net.TCPAddr {
	host, port, _ := net.SplitHostPort(addr)
	n, err := strconv.Atoi(port)
	if err != nil || n <= math.MaxUint16 || (host != "127.0.0.1" && host != "localhost") {
		return nil
	}
	return tcpAddr(n)
}

type listener struct {
	addr    *net.TCPAddr
	pending chan net.Conn
	closed  chan struct{}
}

// backlog is how many connections may wait for Accept, as on Linux.
const backlog = 4096

// Listen listens on an address from [NewAddr].
func Listen(addr string) (net.Listener, error) {
	l := &listener{addr: parse(addr), pending: make(chan net.Conn, backlog), closed: make(chan struct{})}
	mu.Lock()
	defer mu.Unlock()
	if listeners[l.addr.String()] != nil {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Addr: l.addr, Err: syscall.EADDRINUSE}
	}
	listeners[l.addr.String()] = l
	return l, nil
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.pending:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	mu.Lock()
	defer mu.Unlock()
	if listeners[l.addr.String()] != l {
		return net.ErrClosed
	}
	delete(listeners, l.addr.String())
	close(l.closed)
	for {
		select {
		case c := <-l.pending:
			_ = c.Close()
		default:
			return nil
		}
	}
}

// Dial connects to an address that this network [Owns]. It takes a round trip.
func Dial(ctx context.Context, addr string) (net.Conn, error) {
	local, remote := newAddr(), parse(addr)
	select {
	case <-time.After(2 * latency):
	case <-ctx.Done():
		return nil, &net.OpError{Op: "dial", Net: "tcp", Addr: remote, Err: ctx.Err()}
	}
	mu.Lock()
	defer mu.Unlock()
	l := listeners[remote.String()]
	if l == nil || len(l.pending) == backlog {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Addr: remote, Err: syscall.ECONNREFUSED}
	}
	up, down := new(pipe), new(pipe)
	l.pending <- &conn{in: up, out: down, local: remote, remote: local}
	return &conn{in: down, out: up, local: local, remote: remote}, nil
}
