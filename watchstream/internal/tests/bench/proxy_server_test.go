package bench

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"runtime/pprof"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// route is how clients reach etcd.
type route string

const (
	direct     route = "direct"
	grpcProxy  route = "grpc-proxy"
	watchproxy route = "watchproxy"
	// relay copies bytes between two sockets, which is the least that a hop can cost.
	relay route = "relay"
)

var routes = []route{direct, grpcProxy, watchproxy}

// columns are those of the proxies' table.
var columns = []route{direct, grpcProxy, watchproxy, relay}

// serveProxy is a proxy's process. It answers "cpu" with its microseconds so far and any other line
// with its memory, and ends with stdin. $PROXY_PROFILE names a file for a CPU profile of ours.
func serveProxy(kind route, endpoint string) error {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	newProxy := map[route]func(clientv3.Config) (func(net.Listener) error, error){
		grpcProxy: newGRPCProxy, watchproxy: newWatchproxy, relay: newRelay,
	}[kind]
	run, err := newProxy(clientv3.Config{Endpoints: []string{endpoint}, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	if kind == watchproxy {
		if profile, err := os.Create(os.Getenv("PROXY_PROFILE")); err == nil && pprof.StartCPUProfile(profile) == nil {
			defer pprof.StopCPUProfile()
		}
	}
	go run(l) //nolint:errcheck // it serves until the process ends
	fmt.Println(l.Addr())
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		if commands.Text() == "cpu" {
			fmt.Println(int(metric("process_cpu_seconds_total") * 1e6))
		} else {
			fmt.Println(memory())
		}
	}
	return nil
}

func newWatchproxy(cfg clientv3.Config) (func(net.Listener) error, error) {
	cfg.DialOptions = []grpc.DialOption{grpc.WithStaticStreamWindowSize(16 << 20), grpc.WithStaticConnWindowSize(16 << 20)} // as the command has them
	cli, err := watchstream.NewClient(cfg)
	if err != nil {
		return nil, err
	}
	proxy, err := serve.NewProxy(cli, serve.ProxyConfig{})
	if err != nil {
		return nil, err
	}
	return proxy.Serve, nil
}

func newRelay(cfg clientv3.Config) (func(net.Listener) error, error) {
	pass := func(to, from net.Conn) {
		// Hiding the types keeps io.Copy from splice, which takes more system calls for a small message.
		_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
		_ = to.Close()
	}
	return func(l net.Listener) error {
		for {
			client, err := l.Accept()
			if err != nil {
				return err
			}
			etcd, err := net.Dial("tcp", cfg.Endpoints[0])
			if err != nil {
				return err
			}
			go pass(etcd, client)
			go pass(client, etcd)
		}
	}, nil
}

// newGRPCProxy leaves out the metrics interceptors and the port multiplexer of etcd's command, so it is a little faster.
func newGRPCProxy(cfg clientv3.Config) (func(net.Listener) error, error) {
	cli, err := clientv3.New(cfg)
	if err != nil {
		return nil, err
	}
	server := grpc.NewServer()
	kv, _ := grpcproxy.NewKvProxy(cli)
	watch, _ := grpcproxy.NewWatchProxy(context.Background(), cfg.Logger, cli)
	pb.RegisterKVServer(server, kv)
	pb.RegisterWatchServer(server, watch)
	return server.Serve, nil
}

// through calls measure with a server whose clients take that route, and the new proxy on it, or nil.
func (s *server) through(r route, measure func(s *server, proxy *process)) {
	if r == direct {
		measure(s, nil)
		return
	}
	via, proxy := *s, startProcess(s.b, string(r)+" "+s.near)
	_, err := fmt.Fscanln(proxy.answers, &via.near)
	require.NoError(s.b, err)
	if via.wedgeable = r == grpcProxy; r == grpcProxy { // it watches a key to notice a lost leader
		for via.resident = 1; s.tell("count") == 0; {
			time.Sleep(time.Millisecond)
		}
	}
	measure(&via, proxy)
	proxy.stop()
	require.True(s.b, s.awaitWatchers(0, time.Minute))
}
