package port

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	http1 = "http/1.1"
	// tlsRecord is the first byte of a TLS handshake.
	tlsRecord = 0x16
	// firstRequestTime is how long a client that may speak either protocol has to send its first request.
	firstRequestTime = time.Second
	// maxPeek bounds what is read to find that request's headers.
	maxPeek = 64 << 10
	// headerTableSize is the size that HTTP/2 starts with.
	headerTableSize = 4096
)

// handshake reports whether the client speaks gRPC.
func (c *conn) handshake() (isGRPC bool, err error) {
	_ = c.raw.SetDeadline(time.Now().Add(handshakeTimeout)) // if it fails, so does reading
	defer c.raw.SetDeadline(time.Time{})                    //nolint:errcheck // likewise
	if c.port.tlsConfig == nil {
		return c.peekPreface()
	}

	var offered []string
	secured := tls.Server(c.raw, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		offered = hello.SupportedProtos
		cfg := c.port.tlsConfig()
		cfg.NextProtos = []string{http2.NextProtoTLS, http1}
		cfg.SessionTicketsDisabled = true // their keys would not outlive this connection's config
		return cfg, nil
	}})
	if err := secured.Handshake(); err != nil {
		return false, err
	}
	c.Conn, c.state = secured, new(secured.ConnectionState())
	switch {
	case c.state.NegotiatedProtocol != http2.NextProtoTLS:
		return false, nil
	case slices.Contains(offered, http1):
		return c.peekContentType(), nil
	default:
		return true, nil
	}
}

// peekPreface takes HTTP/2 in plain text for gRPC, as etcd does.
func (c *conn) peekPreface() (isGRPC bool, err error) {
	const method = "PRI "
	c.peeked = make([]byte, len(method))
	if _, err := io.ReadFull(c.Conn, c.peeked); err != nil {
		return false, err
	}
	if c.peeked[0] == tlsRecord {
		return false, errors.New("the client speaks TLS, and this port is plain")
	}
	return string(c.peeked) == method, nil
}

// peekContentType is for clients that offer both versions of HTTP, as curl does, but also a load
// balancer that carries gRPC. One that sends no request is taken for gRPC, whose clients connect
// ahead of their calls and wait for the server to speak.
func (c *conn) peekContentType() (isGRPC bool) {
	_ = c.SetReadDeadline(time.Now().Add(firstRequestTime)) // if it fails, so does reading
	var seen bytes.Buffer
	defer func() { c.peeked = append(c.peeked, seen.Bytes()...) }()
	r := io.TeeReader(io.LimitReader(c.Conn, maxPeek), &seen)
	if _, err := io.CopyN(io.Discard, r, int64(len(http2.ClientPreface))); err != nil {
		return true
	}
	frames := http2.NewFramer(io.Discard, r)
	frames.SetMaxReadFrameSize(maxPeek)
	frames.ReadMetaHeaders = hpack.NewDecoder(headerTableSize, nil)
	for {
		frame, err := frames.ReadFrame()
		if err != nil {
			return true
		}
		if request, ok := frame.(*http2.MetaHeadersFrame); ok {
			return slices.ContainsFunc(request.Fields, func(f hpack.HeaderField) bool {
				return f.Name == "content-type" && strings.HasPrefix(f.Value, "application/grpc")
			})
		}
	}
}
