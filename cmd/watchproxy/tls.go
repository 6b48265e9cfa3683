package main

import (
	"crypto/tls"
	"errors"
	"fmt"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

// Certificates are read again for each handshake, as etcd does, so that they can be renewed in place.

// upstreamTLS returns nil if the connection to etcd is to be plain.
func (f *flags) upstreamTLS() (*tls.Config, error) {
	cfg, err := terminal.ClientTLS(f.endpoints[0], f.caCert, f.cert, f.key)
	switch {
	case err != nil:
		return nil, err
	case cfg == nil && (f.caCert != "" || f.cert != ""):
		return nil, errors.New("--cacert and --cert are for TLS, and --endpoints begins with http://")
	case f.cert == "":
		return cfg, nil
	}
	cfg.Certificates = nil
	cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return f.upstreamCertificate() }
	if _, err := f.upstreamCertificate(); err != nil {
		return nil, err
	}
	if f.trustedCAFile == "" && !f.shareCert && !f.allowCommonName {
		return nil, errors.New("--cert would let anyone who can connect to the proxy reach etcd with that certificate: " +
			"require clients' certificates with --trusted-ca-file, or pass --share-cert-with-anyone")
	}
	return cfg, nil
}

// upstreamCertificate refuses a common name, since etcd takes that for the user of every call without a token.
func (f *flags) upstreamCertificate() (*tls.Certificate, error) {
	pair, err := terminal.ReadPair("--cert and --key", f.cert, f.key)
	if err != nil {
		return nil, err
	}
	if name := pair.Leaf.Subject.CommonName; name != "" && !f.allowCommonName {
		return nil, fmt.Errorf("--cert has the common name %q, so etcd would give every client of the proxy that user's permissions: "+
			"use a certificate without one, or pass --allow-cert-common-name", name)
	}
	return pair, nil
}

// serverTLS returns nil if clients are to connect without TLS.
func (f *flags) serverTLS() (*tls.Config, error) {
	read := func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		return terminal.ReadPair("--cert-file and --key-file", f.certFile, f.keyFile)
	}
	if pair, err := read(nil); pair == nil {
		return nil, err
	}
	authorities, err := terminal.ReadAuthorities("--trusted-ca-file", f.trustedCAFile)
	cfg := &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: read, ClientCAs: authorities}
	if authorities != nil {
		cfg.ClientAuth = tls.RequireAndVerifyClientCert
	}
	return cfg, err
}
