package contract

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/embedtest"
)

// resolveTo makes every name resolve to the given IPv4 addresses until the test ends. No query leaves
// the process.
func resolveTo(t *testing.T, addresses []netip.Addr) {
	system := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = system })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		go answerQuery(far, addresses)
		return near, nil
	}}
	// Package net makes channels at its first lookup, and those must not belong to a bubble.
	found, err := net.DefaultResolver.LookupHost(t.Context(), "etcd.test.")
	require.NoError(t, err)
	require.Len(t, found, len(addresses))
}

// answerQuery answers one DNS query, framed as on TCP.
func answerQuery(conn net.Conn, addresses []netip.Addr) {
	defer conn.Close() //nolint:errcheck // it is a pipe
	var length uint16
	if binary.Read(conn, binary.BigEndian, &length) != nil {
		return
	}
	query := make([]byte, length)
	if _, err := io.ReadFull(conn, query); err != nil {
		return
	}
	const headerSize, typeA = 12, 1
	nameEnd := headerSize + slices.Index(query[headerSize:], 0) + 1
	if binary.BigEndian.Uint16(query[nameEnd:]) != typeA {
		addresses = nil
	}
	answer := slices.Concat(query[:2], []byte{0x85, 0x80, 0, 1, 0, byte(len(addresses)), 0, 0, 0, 0}, query[headerSize:nameEnd+4])
	for _, a := range addresses {
		answer = slices.Concat(answer, []byte{0xc0, headerSize, 0, typeA, 0, 1, 0, 0, 0, 60, 0, 4}, a.AsSlice())
	}
	_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...))
}

type connTo struct {
	net.Conn
	remote netip.AddrPort
}

func (c connTo) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.remote) }

// It is not parallel, since it replaces the resolver.
func TestAWatchLeavesTheFirstAddressOfItsOnlyEndpoint(t *testing.T) {
	addresses := []netip.Addr{netip.MustParseAddr("127.0.0.11"), netip.MustParseAddr("127.0.0.12"), netip.MustParseAddr("127.0.0.13")}
	resolveTo(t, addresses)
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		cli := m.client(t, configOf(c, embedtest.Via("etcd.test.:2379"), dialling(func(ctx context.Context, addr string) (net.Conn, error) {
			to, err := netip.ParseAddrPort(addr)
			if err != nil { // a name, whose first address accepts the connection
				to = netip.AddrPortFrom(addresses[0], 2379)
			}
			conn, err := embedtest.Dial(ctx, c.Member(slices.Index(addresses, to.Addr())).Endpoint())
			return connTo{conn, to}, err
		})))
		ch, majority := cli.Watch(t.Context(), "/k"), clientBeside(t, c, c.Member(0))
		time.Sleep(time.Second)
		c.Member(0).Partition()
		moved := within(t, 15*time.Second)
		expect(t, ch, putSomehow(t, majority))
		if m == byNewClient {
			expect(t, ch, putSomehow(t, cli))
		}
		moved()
	})
}
