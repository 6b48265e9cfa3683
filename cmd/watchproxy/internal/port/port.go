// Package port shares one listener between a gRPC server and an HTTP server.
//
// It does the TLS handshake, looks at what the client sends first, and hands the whole connection to
// one of the two. gRPC thus keeps its own transport, which is much faster than that of net/http.
package port

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"time"

	"go.uber.org/zap"
)

// handshakeTimeout is how long a client has to say what it speaks. It is etcd's limit for TLS.
const handshakeTimeout = 10 * time.Second

// Port sorts the connections of a listener.
type Port struct {
	listener  net.Listener
	tlsConfig func() *tls.Config
	refusals  *refusalLog

	grpc, http chan arrival
	open       context.Context
	close      context.CancelFunc
	goroutines sync.WaitGroup

	mu sync.Mutex
	// certified are the open connections whose clients have shown a certificate.
	certified map[*conn]struct{}
}

// New starts to accept connections on l. It calls tlsConfig for each, unless that is nil for plain text.
func New(l net.Listener, tlsConfig func() *tls.Config, logger *zap.Logger) *Port {
	p := &Port{
		listener: l, tlsConfig: tlsConfig, refusals: newRefusalLog(logger),
		grpc: make(chan arrival), http: make(chan arrival), certified: make(map[*conn]struct{}),
	}
	p.open, p.close = context.WithCancel(context.Background())
	p.goroutines.Go(p.accept)
	return p
}

// GRPC returns the listener of the gRPC server, which needs [Credentials]. Closing it closes the port.
func (p *Port) GRPC() net.Listener { return side{p, p.grpc} }

// HTTP returns the listener of the HTTP server. TLS has been taken off, so to the server HTTP/2 is
// unencrypted. Closing it closes the port.
func (p *Port) HTTP() net.Listener { return side{p, p.http} }

// Close stops listening, and closes the connections that no server has taken yet.
func (p *Port) Close() error {
	p.close()
	err := p.listener.Close()
	p.goroutines.Wait()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

// Relay connects to the gRPC server in memory, on behalf of a connection from [Port.HTTP]. The server
// sees that client's address and certificate.
func (p *Port) Relay(client net.Conn) (net.Conn, error) {
	near, far := net.Pipe()
	if !p.deliver(p.grpc, arrival{conn: relayed{Conn: far, client: client}}) {
		return nil, net.ErrClosed
	}
	return near, nil
}

// Recheck closes the open connections whose certificates check no longer accepts.
func (p *Port) Recheck(check func(tls.ConnectionState) error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.certified {
		if err := check(*c.state); err != nil {
			p.refusals.log("closed a client's connection", c.RemoteAddr(), err)
			_ = c.raw.Close() // closing TLS could wait for the client
			delete(p.certified, c)
		}
	}
}

func (p *Port) accept() {
	for p.open.Err() == nil {
		raw, err := p.listener.Accept()
		if err != nil {
			// gRPC knows which errors pass, and how long to wait before it takes the next.
			p.deliver(p.grpc, arrival{err: err})
			continue
		}
		p.goroutines.Go(func() { p.admit(raw) })
	}
}

func (p *Port) admit(raw net.Conn) {
	stop := context.AfterFunc(p.open, func() { _ = raw.Close() })
	c := &conn{Conn: raw, raw: raw, port: p}
	isGRPC, err := c.handshake()
	stop()
	if err != nil {
		if p.open.Err() == nil && !isProbe(err) {
			p.refusals.log("refused a client's handshake", raw.RemoteAddr(), err)
		}
		_ = raw.Close()
		return
	}
	p.remember(c)
	server := p.http
	if isGRPC {
		server = p.grpc
	}
	if !p.deliver(server, arrival{conn: c}) {
		_ = c.Close()
	}
}

// deliver returns false if the port closes before the server takes a.
func (p *Port) deliver(server chan<- arrival, a arrival) bool {
	select {
	case server <- a:
		return true
	case <-p.open.Done():
		return false
	}
}

func (p *Port) remember(c *conn) {
	if c.state == nil || len(c.state.PeerCertificates) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.certified[c] = struct{}{}
}

func (p *Port) forget(c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.certified, c)
}

// arrival is the result of one Accept.
type arrival struct {
	conn net.Conn
	err  error
}

// side is the listener of one of the two servers.
type side struct {
	port     *Port
	arrivals <-chan arrival
}

func (s side) Accept() (net.Conn, error) {
	select {
	case a := <-s.arrivals:
		return a.conn, a.err
	case <-s.port.open.Done():
		return nil, net.ErrClosed
	}
}

func (s side) Addr() net.Addr { return s.port.listener.Addr() }
func (s side) Close() error   { return s.port.Close() }
