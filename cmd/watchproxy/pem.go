package main

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const pemBegin = "-----BEGIN"

// wholePEM returns a file's text and its blocks. Go's parsers skip a block that is cut short, and so
// would take the first half of a bundle for all of it.
func wholePEM(file []byte) (text []byte, blocks []*pem.Block, err error) {
	text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), file)
	if err != nil {
		return nil, nil, err
	}
	block, rest := pem.Decode(text)
	for ; block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	rest = bytes.TrimSpace(rest)
	if bytes.Count(text, []byte(pemBegin)) > len(blocks) || len(rest) > 0 && bytes.HasPrefix([]byte(pemBegin), rest) {
		return nil, nil, errors.New("the file has a PEM block that is cut short, indented or damaged")
	}
	return text, blocks, nil
}

func parseAuthorities(files [][]byte) (*x509.CertPool, error) {
	text, _, err := wholePEM(files[0])
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, errors.New("the file holds no PEM certificate")
	}
	return pool, nil
}

func parsePair(files [][]byte) (*tls.Certificate, error) {
	cert, _, err := wholePEM(files[0])
	if err != nil {
		return nil, err
	}
	key, _, err := wholePEM(files[1])
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	return &pair, err
}

// revocations are the serial numbers of revoked certificates. As in etcd, the issuer plays no part.
//
// etcd's own check is not used, because it refuses every client while its file is being written.
type revocations map[string]bool

// parseRevocations takes DER, as etcd does, and any number of lists in PEM, which OpenSSL writes.
func parseRevocations(files [][]byte) (revocations, error) {
	_, blocks, err := wholePEM(files[0])
	if err != nil {
		return nil, err
	}
	if len(blocks) == 0 {
		blocks = []*pem.Block{{Bytes: files[0]}}
	}
	revoked := make(revocations)
	for _, block := range blocks {
		list, err := x509.ParseRevocationList(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("the file is not a revocation list in PEM or DER: %w", err)
		}
		for _, entry := range list.RevokedCertificateEntries {
			revoked[string(entry.SerialNumber.Bytes())] = true
		}
	}
	return revoked, nil
}

func (r revocations) check(state tls.ConnectionState) error {
	for _, cert := range state.PeerCertificates {
		if r[string(cert.SerialNumber.Bytes())] {
			return fmt.Errorf("the certificate %q with serial number %x is revoked", cert.Subject, cert.SerialNumber)
		}
	}
	return nil
}
