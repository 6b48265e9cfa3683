package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

var constructors = map[string]func(clientv3.Config) (*clientv3.Client, error){
	"NewClient": func(cfg clientv3.Config) (*clientv3.Client, error) { return watchstream.NewClient(cfg) },
	"New": func(cfg clientv3.Config) (*clientv3.Client, error) {
		cli, err := clientv3.New(cfg)
		if err == nil {
			cli.Watcher, err = watchstream.New(cli)
		}
		return cli, err
	},
}

func TestOnClient35(t *testing.T) {
	require.Regexp(t, `^3\.5\.`, version.Version)
	for name, connect := range constructors {
		for _, password := range []string{"", "secret"} {
			t.Run(fmt.Sprintf("%s, login %t", name, password != ""), func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				etcd := &server{t: t, dir: t.TempDir(), clients: freeURL(t), peers: freeURL(t)}
				etcd.start()
				defer etcd.kill()
				cli, err := connect(etcd.config(ctx, password))
				require.NoError(t, err)
				defer cli.Close()
				require.NotNil(t, watchstream.WatcherOf(cli))
				watchThroughFaults(ctx, t, cli, etcd)
			})
		}
	}
}

func watchThroughFaults(ctx context.Context, t *testing.T, cli *clientv3.Client, etcd *server) {
	put, err := cli.Put(ctx, "/k", "first")
	require.NoError(t, err)
	inf, err := informer.New(ctx, cli, "/")
	require.NoError(t, err)
	defer inf.Stop()
	watch := cli.Watch(ctx, "/", clientv3.WithPrefix(), clientv3.WithPrevKV())

	previous := "first"
	requireSeen := func(value string) {
		t.Helper()
		put, err = cli.Put(ctx, "/k", value)
		require.NoError(t, err)
		resp := <-watch
		require.NoError(t, resp.Err())
		require.Len(t, resp.Events, 1)
		require.Equal(t, put.Header.Revision, resp.Header.Revision)
		require.Equal(t, value, string(resp.Events[0].Kv.Value))
		require.Equal(t, previous, string(resp.Events[0].PrevKv.Value))
		kv, _, err := inf.Get(ctx, "/k")
		require.NoError(t, err)
		require.Equal(t, value, kv.Value)
		previous = value
	}
	requireSeen("at the start")

	storm, cancel := context.WithCancel(ctx)
	for i := range 2000 {
		cli.Watch(storm, fmt.Sprint("other", i))
	}
	cancel()
	requireSeen("after many cancels")

	etcd.kill()
	etcd.start()
	_, err = cli.Get(ctx, "/k") // A read is retried until the server is back, and a write is not.
	require.NoError(t, err)
	requireSeen("after a restart")

	_, err = cli.Compact(ctx, put.Header.Revision)
	require.NoError(t, err)
	resp := <-cli.Watch(ctx, "/k", clientv3.WithRev(1))
	require.ErrorIs(t, resp.Err(), rpctypes.ErrCompacted)
	resp = <-cli.Watch(ctx, "/k", clientv3.WithLimit(1))
	require.ErrorContains(t, resp.Err(), "WithLimit does not apply")
}

// server is a process of the binary that $ETCD names.
type server struct {
	t                   *testing.T
	dir, clients, peers string
	process             *exec.Cmd
}

func (s *server) start() {
	s.process = exec.Command(os.Getenv("ETCD"), "--data-dir", s.dir, "--log-level", "error", "--bcrypt-cost", "4",
		"--listen-client-urls", s.clients, "--advertise-client-urls", s.clients,
		"--listen-peer-urls", s.peers, "--initial-advertise-peer-urls", s.peers, "--initial-cluster", "default="+s.peers)
	s.process.Stderr = os.Stderr
	require.NoError(s.t, s.process.Start())
}

func (s *server) kill() {
	_ = s.process.Process.Kill()
	_ = s.process.Wait()
}

// config waits for the server and, if there is a password, makes it ask for that.
func (s *server) config(ctx context.Context, password string) clientv3.Config {
	cfg := clientv3.Config{Endpoints: []string{s.clients}, Logger: zap.NewNop()}
	admin, err := clientv3.New(cfg)
	require.NoError(s.t, err)
	defer admin.Close()
	check := func(_ any, err error) { require.NoError(s.t, err) }
	check(admin.Get(ctx, "ready"))
	if password != "" {
		cfg.Username, cfg.Password = "root", password
		check(admin.UserAdd(ctx, "root", password))
		check(admin.RoleAdd(ctx, "root"))
		check(admin.UserGrantRole(ctx, "root", "root"))
		check(admin.AuthEnable(ctx))
	}
	return cfg
}

func freeURL(t *testing.T) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	return "http://" + l.Addr().String()
}
