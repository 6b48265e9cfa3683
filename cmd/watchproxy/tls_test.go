package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/embedtest"
)

// selfSigned writes a certificate for loopback that is its own authority, with its key, to one file.
func selfSigned(t testing.TB, file, commonName string) string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: commonName, Organization: []string{"test"}}, NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, DNSNames: []string{"localhost", "good.test"}, IsCA: true, BasicConstraintsValid: true,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})...)
	require.NoError(t, os.WriteFile(file, text, 0o600))
	return file
}

func TestBothSidesMayUseTLSAndClientsThenNeedACertificate(t *testing.T) {
	t.Parallel()
	c, ctx := embedtest.Start(t, embedtest.WithTLS()), bounded(t)
	upstream, own := c.TLSFiles(), selfSigned(t, filepath.Join(t.TempDir(), "proxy.pem"), "")
	proxy := start(t, "--endpoints", c.Endpoints()[0], "--cacert", upstream.CA, "--cert", upstream.Cert, "--key", upstream.Key,
		"--cert-file", own, "--key-file", own, "--trusted-ca-file", own)
	for cert, admitted := range map[string]bool{own: true, "": false} {
		tlsConfig, err := terminal.ClientTLS(proxy.Listen, own, cert, cert)
		require.NoError(t, err)
		cli, err := c.NewClient(embedtest.Via(proxy.Listen), func(cfg *clientv3.Config) { cfg.TLS, cfg.DialTimeout = tlsConfig, 0 })
		require.NoError(t, err)
		_, err = pb.NewKVClient(cli.ActiveConnection()).Range(ctx, &pb.RangeRequest{Key: []byte("/k")}) // which does not wait for a connection
		require.Equal(t, admitted, err == nil, err)
	}
	said := refusal(t, terminal.NoConnection, "--listen-addr", anyPort, "--endpoints", c.Endpoints()[0], "--cacert", own, "--dial-timeout=3s")
	require.Contains(t, said, "unknown authority")
}

func TestACertificateThatNamesAUserIsRefusedUnlessAllowed(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "client.pem")
	args := []string{"--listen-addr", anyPort, "--endpoints", mute(t), "--cert", file, "--key", file, "--dial-timeout=0"}
	selfSigned(t, file, "")
	f, err := parseFlags(append(args, "--share-cert-with-anyone"))
	require.NoError(t, err)
	earlier, err := f.upstreamTLS(zap.NewNop())
	require.NoError(t, err)

	selfSigned(t, file, "root")
	require.Empty(t, earlier.pair.current().Leaf.Subject.CommonName, "a renewal is checked too")
	require.Contains(t, refusal(t, terminal.BadArguments, append(args, "--share-cert-with-anyone")...), `common name "root"`)
	start(t, append(args, "--allow-cert-common-name")...)
}

func TestTheProxyLendsItsCertificateOnlyToCheckedClientsUnlessAllowed(t *testing.T) {
	t.Parallel()
	file := selfSigned(t, filepath.Join(t.TempDir(), "client.pem"), "")
	with := func(more ...string) []string {
		return append([]string{"--listen-addr", anyPort, "--endpoints", mute(t), "--cert", file, "--key", file}, more...)
	}
	for _, args := range [][]string{with(), with("--cert-file", file, "--key-file", file)} {
		said := refusal(t, terminal.BadArguments, args...)
		require.Contains(t, said, "--trusted-ca-file")
		require.Contains(t, said, "--share-cert-with-anyone")
	}
	start(t, with("--dial-timeout=0", "--cert-file", file, "--key-file", file, "--trusted-ca-file", file)...)
	start(t, with("--dial-timeout=0", "--share-cert-with-anyone")...)
	start(t, with("--dial-timeout=0", "--allow-cert-common-name")...)
}
