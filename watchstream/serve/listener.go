package serve

import (
	"context"
	"net"
	"time"
)

// listener closes the connections that are in their handshake when its context ends. gRPC would wait
// two minutes for each before it told any client to go away, and even before it cut them off.
type listener struct {
	net.Listener
	handshakes context.Context
}

func (l listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &accepted{Conn: conn, handshakes: l.handshakes}, nil
}

type accepted struct {
	net.Conn
	handshakes context.Context
	// spare is set during the handshake, and keeps the connection from being closed.
	spare func() bool
}

// SetDeadline follows the handshake: gRPC sets a deadline before it, and clears that after it.
func (c *accepted) SetDeadline(t time.Time) error {
	if c.spare != nil {
		c.spare()
		c.spare = nil
	}
	if !t.IsZero() {
		c.spare = context.AfterFunc(c.handshakes, func() { _ = c.Close() })
	}
	return c.Conn.SetDeadline(t)
}
