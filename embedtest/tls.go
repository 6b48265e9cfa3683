package embedtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
)

// TLSFiles are the paths of the PEM files that a client needs, as for etcdctl's
// --cacert, --cert and --key.
type TLSFiles struct {
	CA, Cert, Key string
}

// TLSFiles returns the files for a client of a cluster started [WithTLS], and
// empty paths otherwise. The certificate names no user.
func (c *Cluster) TLSFiles() TLSFiles {
	if c.certs == nil {
		return TLSFiles{}
	}
	return c.certs.files
}

type certs struct {
	files  TLSFiles
	client *tls.Config
	server transport.TLSInfo
}

func writeCerts(dir string) (*certs, error) {
	ca, err := issue(dir, "ca", nil, &x509.Certificate{
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign,
	})
	if err != nil {
		return nil, err
	}
	server, err := issue(dir, "server", ca, &x509.Certificate{
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
	})
	if err != nil {
		return nil, err
	}
	client, err := issue(dir, "client", ca, &x509.Certificate{
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	if err != nil {
		return nil, err
	}
	c := &certs{
		files: TLSFiles{CA: ca.certPath, Cert: client.certPath, Key: client.keyPath},
		server: transport.TLSInfo{
			TrustedCAFile: ca.certPath, CertFile: server.certPath, KeyFile: server.keyPath, ClientCertAuth: true,
		},
	}
	c.client, err = transport.TLSInfo{TrustedCAFile: c.files.CA, CertFile: c.files.Cert, KeyFile: c.files.Key}.ClientConfig()
	return c, err
}

type identity struct {
	cert              *x509.Certificate
	key               *ecdsa.PrivateKey
	certPath, keyPath string
}

// issue completes cert, has issuer sign it (or itself, for nil) and writes it out.
func issue(dir, name string, issuer *identity, cert *x509.Certificate) (*identity, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	// No common name: etcd would take it for a user.
	cert.Subject = pkix.Name{Organization: []string{"embedtest " + name}}
	cert.NotBefore, cert.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(1, 0, 0)
	id := &identity{cert, key, filepath.Join(dir, name+".crt"), filepath.Join(dir, name+".key")}
	if issuer == nil {
		issuer = id
	}
	certDER, err := x509.CreateCertificate(rand.Reader, cert, issuer.cert, key.Public(), issuer.key)
	if err != nil {
		return nil, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return id, errors.Join(
		os.WriteFile(id.certPath, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}), 0o600),
		os.WriteFile(id.keyPath, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600),
	)
}
