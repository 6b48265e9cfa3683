package main

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/embedtest"
)

// stubDNS answers the command's lookups in memory. The service etcd-client-PORT of plain.test, and
// etcd-client-ssl-PORT of good.test and evil.test, is at that port of loopback.
func stubDNS() {
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go answerDNS(server)
		return client, nil
	}}
}

func answerDNS(conn net.Conn) {
	defer conn.Close() //nolint:errcheck // it is a pipe
	var length uint16
	_ = binary.Read(conn, binary.BigEndian, &length) // then there is nothing to unpack
	query, _ := io.ReadAll(io.LimitReader(conn, int64(length)))
	var m dnsmessage.Message
	if m.Unpack(query) != nil {
		return
	}
	m.Response, m.Authoritative, m.Additionals = true, true, nil
	question := m.Questions[0]
	header := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}
	service, domain, _ := strings.Cut(question.Name.String(), "._tcp.")
	prefix := map[string]string{"plain.test.": "_etcd-client-", "good.test.": "_etcd-client-ssl-", "evil.test.": "_etcd-client-ssl-"}[domain]
	if port, err := strconv.ParseUint(strings.TrimPrefix(service, prefix), 10, 16); err == nil {
		record := &dnsmessage.SRVResource{Target: dnsmessage.MustNewName("localhost."), Port: uint16(port)}
		m.Answers = []dnsmessage.Resource{{Header: header, Body: record}}
	} else if service != "localhost." {
		m.RCode = dnsmessage.RCodeNameError
	} else if question.Type == dnsmessage.TypeA {
		m.Answers = []dnsmessage.Resource{{Header: header, Body: &dnsmessage.AResource{A: [4]byte{127, 0, 0, 1}}}}
	}
	answer, _ := m.Pack() // the lookup then fails
	_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...))
}

func TestMembersAreDiscoveredOnlyWithTLSForTheDomainUnlessAllowed(t *testing.T) {
	t.Parallel()
	c, cert := embedtest.Start(t), selfSigned(t, filepath.Join(t.TempDir(), "proxy.pem"), "")
	discover := func(domain, endpoint string, more ...string) []string {
		port := endpoint[strings.LastIndex(endpoint, ":")+1:]
		return append([]string{"--listen-addr", anyPort, "--discovery-srv", domain, "--discovery-srv-name", port}, more...)
	}
	require.Contains(t, refusal(t, terminal.BadArguments, discover("missing.test", c.Endpoints()[0])...), "no such host")
	require.Contains(t, refusal(t, terminal.BadArguments, discover("plain.test", c.Endpoints()[0])...), "--insecure-discovery")

	// This one stands in for a member whose certificate names good.test.
	member := start(t, discover("plain.test", c.Endpoints()[0], "--insecure-discovery", "--cert-file", cert, "--key-file", cert)...)
	start(t, discover("good.test", member.Listen, "--cacert", cert)...)
	forged := start(t, discover("evil.test", member.Listen, "--cacert", cert, "--dial-timeout=0")...)
	require.Eventually(t, func() bool {
		code, why := forged.get(t, "/readyz")
		return code == http.StatusServiceUnavailable && strings.Contains(why, "not evil.test")
	}, patience, pollInterval)
}
