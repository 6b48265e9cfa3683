package bubble

import (
	"context"
	"net"
	"net/http"
	"reflect"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/rafthttp"

	"github.com/watchstream/etcdwatch/embedtest/internal/memnet"
)

// RoutePeers has the server's requests to its peers go over the network in memory. Those that it
// has made before fail, and it repeats them. Call release once the server has stopped.
func RoutePeers(s *etcdserver.EtcdServer) (release func(), err error) {
	server := reflect.ValueOf(s)
	raft := field(field(server, "r"), "transport")
	requests := &http.Transport{DialContext: dial}
	streams := &http.Transport{DialContext: dialStream, DisableKeepAlives: true}
	for _, route := range []struct {
		from reflect.Value
		to   *http.Transport
	}{
		{field(server, "peerRt"), requests},
		{field(raft, "pipelineRt"), requests},
		{field(raft, "streamRt"), streams},
	} {
		from := pointerTo[http.Transport](indirect(route.from))
		if from == nil {
			return nil, errUnknownVersion
		}
		// Unlike setting its dialer, this is safe while the transport is in use.
		from.RegisterProtocol("http", route.to)
	}
	return requests.CloseIdleConnections, nil
}

func dial(ctx context.Context, _, addr string) (net.Conn, error) { return memnet.Dial(ctx, addr) }

func dialStream(ctx context.Context, _, addr string) (net.Conn, error) {
	conn, err := memnet.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	return streamConn{conn}, nil
}

// streamConn gives up on a peer that has gone silent, as etcd's own streams do.
type streamConn struct{ net.Conn }

func (c streamConn) Read(b []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(rafthttp.ConnReadTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Read(b)
}
