package embedtest

import (
	"errors"
	"net"
	"sync"

	"github.com/watchstream/etcdwatch/embedtest/internal/memnet"
)

// A port is a loopback address that stays ours while nothing listens on it.
//
// It is held by an idle connection that was once accepted there. The kernel
// gives such a port to nobody who asks for a free one, yet lets us listen on it
// again, and refuses connections in between as it does for a dead server. An
// address in memory needs no holding.
type port struct {
	addr     string
	accepted net.Conn
	dialed   net.Conn
}

func reservePort() (*port, error) {
	addr := freeAddr()
	if memnet.Owns(addr) {
		return &port{addr: addr}, nil
	}
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	defer l.Close() //nolint:errcheck // nothing was written
	p := &port{addr: l.Addr().String()}
	if p.dialed, err = net.Dial("tcp", p.addr); err != nil {
		return nil, err
	}
	if p.accepted, err = l.Accept(); err != nil {
		return nil, errors.Join(err, p.dialed.Close())
	}
	return p, nil
}

func (p *port) release() {
	if p.dialed != nil {
		_ = p.dialed.Close()
		_ = p.accepted.Close()
	}
}

// A listener takes its connections with it when it closes. gRPC and net/http
// would wait for a peer that has connected and says nothing.
type listener struct {
	net.Listener

	mu    sync.Mutex
	conns map[*acceptedConn]struct{} // nil once closed
}

func listen(addr string) (*listener, error) {
	l, err := listenAt(addr)
	if err != nil {
		return nil, err
	}
	return &listener{Listener: l, conns: map[*acceptedConn]struct{}{}}, nil
}

func (l *listener) Accept() (net.Conn, error) {
	raw, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conns == nil {
		_ = raw.Close()
		return nil, net.ErrClosed
	}
	conn := &acceptedConn{Conn: raw, from: l}
	l.conns[conn] = struct{}{}
	return conn, nil
}

func (l *listener) Close() error {
	err := l.Listener.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	for conn := range l.conns {
		_ = conn.Conn.Close()
	}
	l.conns = nil
	return err
}

type acceptedConn struct {
	net.Conn
	from *listener
}

func (c *acceptedConn) Close() error {
	c.from.mu.Lock()
	delete(c.from.conns, c)
	c.from.mu.Unlock()
	return c.Conn.Close()
}
