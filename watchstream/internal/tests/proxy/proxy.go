// Package proxy tests the package serve against real etcd, and runs a proxy for other tests.
package proxy

import (
	"context"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// Proxy is a [serve.Proxy] at an address that outlasts restarts. It stops when the test ends.
type Proxy struct {
	// Endpoint is what clients dial.
	Endpoint string
	// Watcher is that of the present run.
	Watcher *watchstream.Watcher

	tb       testing.TB
	addr     net.Addr
	upstream clientv3.Config
	config   serve.ProxyConfig
	opts     []watchstream.Option
	// accepted has the connections to Endpoint. The socket is never given up, so nothing else can take its port.
	accepted chan net.Conn
	stop     func(context.Context)
}

// Start runs a proxy in front of the given endpoints.
func Start(tb testing.TB, endpoints []string, config serve.ProxyConfig, opts ...watchstream.Option) *Proxy {
	tb.Helper()
	socket, err := embedtest.Listen()
	require.NoError(tb, err)
	p := &Proxy{
		Endpoint: socket.Addr().String(), addr: socket.Addr(), tb: tb, config: config, opts: opts, accepted: make(chan net.Conn),
		upstream: clientv3.Config{
			Endpoints: endpoints, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(embedtest.Dial)},
		},
	}
	ended, end := context.WithCancel(context.Background())
	var accepting sync.WaitGroup
	accepting.Go(func() {
		for conn, err := socket.Accept(); err == nil; conn, err = socket.Accept() {
			select {
			case p.accepted <- conn:
			case <-ended.Done():
				_ = conn.Close()
			}
		}
	})
	p.run()
	tb.Cleanup(func() {
		end()
		_ = socket.Close()
		accepting.Wait()
		p.stop(ended)
	})
	return p
}

func (p *Proxy) run() {
	cli, err := watchstream.NewClient(p.upstream, p.opts...)
	require.NoError(p.tb, err)
	proxy, err := serve.NewProxy(cli, p.config)
	require.NoError(p.tb, err)
	var serving sync.WaitGroup
	l := &listener{addr: p.addr, accepted: p.accepted, closed: make(chan struct{})}
	serving.Go(func() { assert.NoError(p.tb, proxy.Serve(l)) })
	p.Watcher = watchstream.WatcherOf(cli)
	p.stop = func(ctx context.Context) {
		proxy.Shutdown(ctx)
		serving.Wait()
		_ = cli.Close()
	}
}

// Restart drains the proxy until ctx ends, calls meanwhile, and starts another that knows nothing of it.
func (p *Proxy) Restart(ctx context.Context, meanwhile func()) {
	p.stop(ctx)
	meanwhile()
	p.run()
}

// listener is one run's view of the socket.
type listener struct {
	addr     net.Addr
	accepted <-chan net.Conn
	closed   chan struct{}
	once     sync.Once
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.accepted:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *listener) Addr() net.Addr { return l.addr }
