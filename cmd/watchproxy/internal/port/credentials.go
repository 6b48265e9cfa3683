package port

import (
	"crypto/tls"
	"net"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// Credentials tell a gRPC server the outcome of the handshakes that a [Port] has done for it.
func Credentials() credentials.TransportCredentials { return finished{insecure.NewCredentials()} }

// securedAddr is the local address of a connection with TLS. The state travels with the address
// because that is still within reach after the server's own listener has wrapped the connection.
type securedAddr struct {
	net.Addr
	state *tls.ConnectionState
}

type finished struct {
	credentials.TransportCredentials
}

func (f finished) ServerHandshake(c net.Conn) (net.Conn, credentials.AuthInfo, error) {
	addr, ok := c.LocalAddr().(securedAddr)
	if !ok {
		return f.TransportCredentials.ServerHandshake(c)
	}
	level := credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}
	return c, credentials.TLSInfo{State: *addr.state, CommonAuthInfo: level}, nil
}

func (f finished) Clone() credentials.TransportCredentials { return f }
