package main

import (
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"math/big"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/embedtest"
)

func read(t *testing.T, file string) []byte {
	content, err := os.ReadFile(file)
	require.NoError(t, err)
	return content
}

func write(t *testing.T, file string, parts ...[]byte) string {
	require.NoError(t, os.WriteFile(file, slices.Concat(parts...), 0o600))
	return file
}

// revoke returns a list in DER that has the certificate from a file of selfSigned.
func revoke(t *testing.T, file string) []byte {
	pair, err := tls.LoadX509KeyPair(file, file)
	require.NoError(t, err)
	pair.Leaf.KeyUsage = x509.KeyUsageCRLSign
	entry := x509.RevocationListEntry{SerialNumber: pair.Leaf.SerialNumber, RevocationTime: time.Now()}
	template := &x509.RevocationList{Number: big.NewInt(1), RevokedCertificateEntries: []x509.RevocationListEntry{entry}}
	list, err := x509.CreateRevocationList(rand.Reader, template, pair.Leaf, pair.PrivateKey.(crypto.Signer))
	require.NoError(t, err)
	return list
}

func asPEM(list []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: "X509 CRL", Bytes: list}) }

func TestAuthoritiesAndRevocationsTakeEffectWithoutARestart(t *testing.T) {
	t.Parallel()
	c, dir := embedtest.Start(t, embedtest.WithTLS()), t.TempDir()
	own, alice, bob := selfSigned(t, dir+"/own", ""), selfSigned(t, dir+"/alice", "alice"), selfSigned(t, dir+"/bob", "bob")
	upstreamCA, trusted, crl := write(t, dir+"/upstream", read(t, own)), write(t, dir+"/trusted", read(t, alice)), write(t, dir+"/crl", revoke(t, own))
	proxy := start(t, "--endpoints", c.Endpoints()[0], "--dial-timeout=0", "--cacert", upstreamCA, "--cert", c.TLSFiles().Cert, "--key", c.TLSFiles().Key,
		"--cert-file", own, "--key-file", own, "--trusted-ca-file", trusted, "--client-crl-file", crl)
	as := func(cert string) *jsonClient {
		cfg, err := terminal.ClientTLS("", own, cert, cert)
		require.NoError(t, err)
		return newJSONClient(t, proxy.Listen, cfg)
	}
	admits := func(cert string) bool {
		response, err := as(cert).send("/", nil)
		return err == nil && response.Body.Close() == nil
	}

	_, why := proxy.get(t, "/readyz")
	require.NotEqual(t, "ok\n", why)
	write(t, upstreamCA, read(t, c.TLSFiles().CA))
	require.Eventually(t, func() bool { code, _ := proxy.get(t, "/readyz"); return code == http.StatusOK }, patience, pollInterval)

	require.False(t, admits(bob))
	write(t, trusted, read(t, alice), read(t, bob))
	require.True(t, admits(bob))
	write(t, trusted, read(t, alice), read(t, bob)[:100])
	require.True(t, admits(bob), "half a bundle keeps the last good one")

	revoked, spared := as(bob).watch(strings.NewReader(watchK)), as(alice).watch(strings.NewReader(watchK))
	require.Contains(t, revoked(), "created")
	require.Contains(t, spared(), "created")
	write(t, crl, asPEM(revoke(t, bob)))
	require.False(t, admits(bob))
	before := time.Now()
	require.Empty(t, revoked())
	require.Less(t, time.Since(before), patience/2, "the open connection was not closed")
	write(t, crl, revoke(t, bob)[:50])
	require.False(t, admits(bob), "half a list keeps the last good one")
	as(alice).ok("/v3/kv/put", putK)
	require.Contains(t, spared(), `"value":"dg=="`)

	log := proxy.kill(t)
	require.Equal(t, 1, strings.Count(log, "cut short"), log)
	require.Contains(t, log, "is not a revocation list")
	require.Regexp(t, `refused a client's handshake.*CN=bob.* is revoked`, log)
}

func TestFilesAreReadAsTheyAreSavedAndNeverInPart(t *testing.T) {
	first, second := selfSigned(t, filepath.Join(t.TempDir(), "a"), ""), selfSigned(t, filepath.Join(t.TempDir(), "b"), "")
	head := string(asPEM(revoke(t, first)))
	clean := head + string(asPEM(revoke(t, second)))
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	for _, saved := range []string{clean, "\ufeff" + clean, utf16, strings.ReplaceAll(clean, "\n", "\r\n"), "Issuer: CN=ca\n" + clean + "# end", strings.TrimSpace(clean)} {
		revoked, err := parseRevocations([][]byte{[]byte(saved)})
		require.NoError(t, err, saved)
		require.Len(t, revoked, 2, saved)
	}
	for n := range len(clean) - 1 {
		// A file that ends between two blocks cannot be told from a shorter one.
		if _, err := parseRevocations([][]byte{[]byte(clean[:n])}); n != len(head) && n != len(head)-1 {
			require.Error(t, err, clean[:n])
		}
	}
}

func TestClientsAreHeldToTheVersionAndSuitesAndRefusalsAreLoggedSparingly(t *testing.T) {
	t.Parallel()
	own := selfSigned(t, filepath.Join(t.TempDir(), "proxy.pem"), "")
	with := func(flag string) *running {
		return start(t, "--endpoints", mute(t), "--dial-timeout=0", "--cert-file", own, "--key-file", own, flag)
	}
	admits := func(proxy *running, version, suite uint16) bool {
		cfg, err := terminal.ClientTLS("", own, "", "")
		require.NoError(t, err)
		cfg.MaxVersion, cfg.CipherSuites = version, []uint16{suite}
		conn, err := tls.Dial("tcp", proxy.Listen, cfg)
		return err == nil && conn.Close() == nil
	}
	const aes128, aes256 = tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384
	picky := with("--listen-cipher-suites=TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384, " + tls.CipherSuiteName(aes256))
	require.True(t, admits(picky, tls.VersionTLS12, aes256))
	require.False(t, admits(picky, tls.VersionTLS12, aes128))

	began := time.Now()
	modern := with("--tls-min-version=TLS1.3")
	for range 30 {
		require.False(t, admits(modern, tls.VersionTLS12, aes128))
	}
	require.True(t, admits(modern, tls.VersionTLS13, aes128))
	logged := strings.Count(modern.kill(t), "client offered only unsupported versions")
	require.Positive(t, logged)
	require.LessOrEqual(t, logged, 5+int(time.Since(began).Seconds()))
}
