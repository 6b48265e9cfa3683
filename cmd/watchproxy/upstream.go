package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"path"

	"go.uber.org/zap"
	"google.golang.org/grpc/credentials"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

// upstreamTLS is how the proxy secures its connections to etcd. It is nil if they are plain.
type upstreamTLS struct {
	authorities *reloaded[*x509.CertPool]
	pair        *reloaded[*tls.Certificate]
	// domain is a name that members' certificates must have besides their own, or "".
	domain string
}

func (f *flags) upstreamTLS(logger *zap.Logger) (*upstreamTLS, error) {
	u := new(upstreamTLS)
	var err error
	if f.caCert != "" {
		if u.authorities, err = load(logger, "--cacert", parseAuthorities, f.caCert); err != nil {
			return nil, err
		}
	}
	if f.cert != "" {
		if u.pair, err = load(logger, "--cert and --key", f.parseUpstreamPair, f.cert, f.key); err != nil {
			return nil, err
		}
	}
	if !f.insecureDiscovery {
		u.domain = f.srvDomain
	}
	hasFiles := f.caCert != "" || f.cert != ""
	switch scheme, _, _ := terminal.SplitAddress(f.endpoints[0]); {
	case scheme == "http" && hasFiles:
		return nil, errors.New("--cacert and --cert are for TLS, and --endpoints begins with http://")
	case scheme != "https" && scheme != "unixs" && !hasFiles:
		return nil, nil
	case f.cert != "" && f.trustedCAFile == "" && !f.shareCert && !f.allowCommonName:
		return nil, errors.New("--cert would let anyone who can connect to the proxy reach etcd with that certificate: " +
			"require clients' certificates with --trusted-ca-file, or pass --share-cert-with-anyone")
	}
	return u, nil
}

// parseUpstreamPair refuses a common name, since etcd takes that for the user of every call without a token.
func (f *flags) parseUpstreamPair(files [][]byte) (*tls.Certificate, error) {
	pair, err := parsePair(files)
	if err != nil {
		return nil, err
	}
	if name := pair.Leaf.Subject.CommonName; name != "" && !f.allowCommonName {
		return nil, fmt.Errorf("the certificate has the common name %q, so etcd would give every client of the proxy that user's permissions: "+
			"use a certificate without one, or pass --allow-cert-common-name", name)
	}
	return pair, nil
}

// config is for one connection.
func (u *upstreamTLS) config() *tls.Config {
	cfg := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: u.authorities.current()}
	if pair := u.pair.current(); pair != nil {
		cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	}
	if u.domain != "" {
		// Whoever forges an SRV record can name a host that they have a good certificate for.
		cfg.VerifyConnection = func(state tls.ConnectionState) error { return state.PeerCertificates[0].VerifyHostname(u.domain) }
	}
	return cfg
}

// dial connects to an endpoint for HTTP.
func (u *upstreamTLS) dial(ctx context.Context, endpoint string) (net.Conn, error) {
	_, network, address := terminal.SplitAddress(endpoint)
	if u == nil {
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	cfg := u.config()
	if network == "unix" { // etcd's client expects the socket's name in the certificate
		cfg.ServerName = path.Base(address)
		if host, _, err := net.SplitHostPort(cfg.ServerName); err == nil {
			cfg.ServerName = host
		}
	}
	return (&tls.Dialer{Config: cfg}).DialContext(ctx, network, address)
}

// credentials are for gRPC, whose own would keep the first CA bundle for good.
func (u *upstreamTLS) credentials() credentials.TransportCredentials {
	return renewedCredentials{credentials.NewTLS(nil), u}
}

type renewedCredentials struct {
	credentials.TransportCredentials
	upstream *upstreamTLS
}

func (r renewedCredentials) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return credentials.NewTLS(r.upstream.config()).ClientHandshake(ctx, authority, raw)
}

func (r renewedCredentials) Clone() credentials.TransportCredentials { return r }
