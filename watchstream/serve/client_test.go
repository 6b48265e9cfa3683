package serve

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/credentials"
)

func TestACertificateIsNamedByTheFirstNameThatItHas(t *testing.T) {
	for want, cert := range map[string]*x509.Certificate{
		"alice":              {Subject: pkix.Name{CommonName: "alice"}, DNSNames: []string{"a.example"}},
		"a.example":          {DNSNames: []string{"a.example", "b.example"}},
		"spiffe://example/a": {URIs: []*url.URL{{Scheme: "spiffe", Host: "example", Path: "/a"}}},
		"":                   {},
	} {
		require.Equal(t, want, certificateName(credentials.TLSInfo{State: tls.ConnectionState{PeerCertificates: []*x509.Certificate{cert}}}))
	}
	require.Empty(t, certificateName(credentials.TLSInfo{}))
	require.Empty(t, certificateName(nil))
}
