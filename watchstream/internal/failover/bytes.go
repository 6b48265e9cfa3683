package failover

import (
	"context"
	"net"
	"sync/atomic"

	"google.golang.org/grpc/credentials"
)

// listening returns credentials like inner, whose connections set heard while an answer is arriving.
func listening(inner credentials.TransportCredentials, heard *atomic.Bool) credentials.Bundle {
	if inner == nil {
		return nil
	}
	return listener{inner, heard}
}

type listener struct {
	inner credentials.TransportCredentials
	heard *atomic.Bool
}

func (l listener) TransportCredentials() credentials.TransportCredentials {
	return listeningCredentials{l.inner, l.heard}
}
func (listener) PerRPCCredentials() credentials.PerRPCCredentials { return nil }
func (l listener) NewWithMode(string) (credentials.Bundle, error) { return l, nil }

type listeningCredentials struct {
	credentials.TransportCredentials
	heard *atomic.Bool
}

func (l listeningCredentials) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return l.TransportCredentials.ClientHandshake(ctx, authority, listeningConn{raw, l.heard})
}

// minAnswerRead is more than HTTP/2's pings and window updates come to. Those prove little, because a
// member whose store is stuck still sends them.
const minAnswerRead = 128

type listeningConn struct {
	net.Conn
	heard *atomic.Bool
}

func (c listeningConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n >= minAnswerRead {
		c.heard.Store(true)
	}
	return n, err
}
