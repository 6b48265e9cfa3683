package serve

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
)

// streamNumber tells apart the streams of one address, also among servers that share a Watcher.
var streamNumber atomic.Uint64

// describeClient returns what the inspect page shows of the stream with that context.
func describeClient(ctx context.Context) *delivery.Client {
	c := &delivery.Client{Since: time.Now()}
	if agents := metadata.ValueFromIncomingContext(ctx, "user-agent"); len(agents) > 0 {
		c.UserAgent = agents[0]
	}
	if p, ok := peer.FromContext(ctx); ok && p.Addr != nil {
		c.Address, c.CertificateName = p.Addr.String(), certificateName(p.AuthInfo)
	}
	c.Name = fmt.Sprintf("%s#%d", c.Address, streamNumber.Add(1))
	return c
}

// certificateName returns the common name of a client's certificate, or else its first DNS name or URI.
func certificateName(auth credentials.AuthInfo) string {
	info, ok := auth.(credentials.TLSInfo)
	if !ok || len(info.State.PeerCertificates) == 0 {
		return ""
	}
	switch cert := info.State.PeerCertificates[0]; {
	case cert.Subject.CommonName != "":
		return cert.Subject.CommonName
	case len(cert.DNSNames) > 0:
		return cert.DNSNames[0]
	case len(cert.URIs) > 0:
		return cert.URIs[0].Redacted()
	default:
		return ""
	}
}
