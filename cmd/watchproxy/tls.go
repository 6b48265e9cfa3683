package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/tlsutil"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/cmd/watchproxy/internal/port"
)

// recheckInterval is how long an open connection may outlive the revocation of its certificate.
const recheckInterval = time.Second

// serverTLS is how the proxy secures its clients' connections. It is nil if they are plain.
type serverTLS struct {
	pair        *reloaded[*tls.Certificate]
	authorities *reloaded[*x509.CertPool]
	revoked     *reloaded[revocations]
	minVersion  uint16
	suites      []uint16
}

func (f *flags) serverTLS(logger *zap.Logger) (*serverTLS, error) {
	s := new(serverTLS)
	var err error
	if s.minVersion, err = tlsutil.GetTLSVersion(strings.ToUpper(f.tlsMinVersion)); err != nil {
		return nil, errors.New("--tls-min-version takes TLS1.2 or TLS1.3")
	}
	if s.suites, err = cipherSuites(f.cipherSuites); err != nil {
		return nil, fmt.Errorf("--listen-cipher-suites: %w: use Go's names, such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", err)
	}
	onlyTLS13 := s.minVersion == tls.VersionTLS13
	switch {
	case onlyTLS13 && len(f.cipherSuites) > 0:
		return nil, errors.New("--listen-cipher-suites has no effect with --tls-min-version TLS1.3, whose suites are fixed")
	case f.certFile == "" && (onlyTLS13 || len(f.cipherSuites) > 0):
		return nil, errors.New("--tls-min-version and --listen-cipher-suites need --cert-file and --key-file, or clients have no TLS at all")
	case f.certFile == "":
		return nil, nil
	}
	if s.pair, err = load(logger, "--cert-file and --key-file", parsePair, f.certFile, f.keyFile); err != nil {
		return nil, err
	}
	if f.trustedCAFile != "" {
		if s.authorities, err = load(logger, "--trusted-ca-file", parseAuthorities, f.trustedCAFile); err != nil {
			return nil, err
		}
	}
	if f.crlFile != "" {
		if s.revoked, err = load(logger, "--client-crl-file", parseRevocations, f.crlFile); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// cipherSuites returns those that HTTP/2 allows, if the list names none.
func cipherSuites(list []string) ([]uint16, error) {
	names := strings.Fields(strings.Join(list, " "))
	if len(names) == 0 {
		for _, suite := range tls.CipherSuites() {
			if !strings.Contains(suite.Name, "_CBC_") {
				names = append(names, suite.Name)
			}
		}
	}
	return tlsutil.GetCipherSuites(names)
}

// config is for one connection.
func (s *serverTLS) config() *tls.Config {
	cfg := &tls.Config{
		Certificates: []tls.Certificate{*s.pair.current()},
		MinVersion:   max(s.minVersion, tls.VersionTLS12), CipherSuites: s.suites,
	}
	if s.authorities != nil {
		cfg.ClientAuth, cfg.ClientCAs = tls.RequireAndVerifyClientCert, s.authorities.current()
		cfg.VerifyConnection = s.revoked.current().check
	}
	return cfg
}

// closeRevoked applies the revocation list to open connections until ctx ends, since a watch can keep
// one open for months.
func (s *serverTLS) closeRevoked(ctx context.Context, clients *port.Port) {
	if s == nil || s.revoked == nil {
		return
	}
	ticker := time.NewTicker(recheckInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			clients.Recheck(s.revoked.current().check)
		case <-ctx.Done():
			return
		}
	}
}
