package port

import (
	"crypto/tls"
	"net"
)

// conn is a client's connection, with TLS taken off if it has any.
type conn struct {
	net.Conn
	raw  net.Conn
	port *Port
	// state is nil without TLS.
	state *tls.ConnectionState
	// peeked was read during the handshake, and is the first that the server reads.
	peeked []byte
}

func (c *conn) Read(b []byte) (int, error) {
	if c.peeked == nil {
		return c.Conn.Read(b)
	}
	n := copy(b, c.peeked)
	if c.peeked = c.peeked[n:]; len(c.peeked) == 0 {
		c.peeked = nil
	}
	return n, nil
}

// CloseWrite lets net/http get a refusal to a client that is still sending, before it hangs up.
func (c *conn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}

func (c *conn) Close() error {
	c.port.forget(c)
	return c.Conn.Close()
}

func (c *conn) LocalAddr() net.Addr {
	if c.state == nil {
		return c.Conn.LocalAddr()
	}
	return securedAddr{c.Conn.LocalAddr(), c.state}
}

// relayed is the server's end of a connection in memory that stands for a client's.
type relayed struct {
	net.Conn
	client net.Conn
}

func (r relayed) LocalAddr() net.Addr  { return r.client.LocalAddr() }
func (r relayed) RemoteAddr() net.Addr { return r.client.RemoteAddr() }
