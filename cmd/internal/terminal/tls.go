package terminal

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
)

// ClientTLS reads the files of --cacert, --cert and --key. It returns nil if the connection to
// endpoint is to be plain.
func ClientTLS(endpoint, caCert, cert, key string) (*tls.Config, error) {
	authorities, err := readAuthorities("--cacert", caCert)
	if err != nil {
		return nil, err
	}
	pair, err := readPair("--cert and --key", cert, key)
	if err != nil {
		return nil, err
	}
	if scheme, _ := SplitScheme(endpoint); scheme == "http" || scheme == "" && caCert == "" && cert == "" {
		return nil, nil
	}
	cfg := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: authorities}
	if pair != nil {
		cfg.Certificates = []tls.Certificate{*pair}
	}
	return cfg, nil
}

// readAuthorities returns nil if there is no file.
func readAuthorities(flag, file string) (*x509.CertPool, error) {
	if file == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s: %s holds no PEM certificate", flag, file)
	}
	return pool, nil
}

// readPair returns nil if there are no files.
func readPair(flags, cert, key string) (*tls.Certificate, error) {
	if (cert == "") != (key == "") {
		return nil, fmt.Errorf("%s go together, and only one was given", flags)
	}
	if cert == "" {
		return nil, nil
	}
	pair, err := tls.LoadX509KeyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flags, err)
	}
	return &pair, nil
}
