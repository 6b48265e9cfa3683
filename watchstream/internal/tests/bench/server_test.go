package bench

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

const (
	serverEnv = "WATCHSTREAM_BENCH_SERVER"
	roundTrip = 2 * time.Millisecond
)

func TestMain(m *testing.M) {
	if part := os.Getenv(serverEnv); part != "" {
		if err := play(part); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	code := m.Run()
	printTables()
	os.Exit(code)
}

// play runs this process as etcd, as a cluster, or as a proxy of the given kind in front of the given endpoint.
func play(part string) error {
	if kind, endpoint, ok := strings.Cut(part, " "); ok {
		return serveProxy(route(kind), endpoint)
	}
	if part == "cluster" {
		return serveCluster()
	}
	return serveEtcd()
}

// serveEtcd is the server's process. It answers each line on stdin with its count of
// watchers, and ends with stdin.
func serveEtcd() error {
	c, err := embedtest.New()
	if err != nil {
		return err
	}
	defer c.Close() //nolint:errcheck // the process is ending
	link, err := c.Member(0).NewLink()
	if err != nil {
		return err
	}
	link.SetDelay(roundTrip / 2)
	fmt.Println(c.Member(0).Endpoint(), link.Endpoint())
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		switch command, arg, _ := strings.Cut(commands.Text(), " "); command {
		case "drop":
			link.Drop()
			link.Heal()
		case "near":
			link.SetDelay(0)
		case "blackhole":
			link.Blackhole()
		case "rate":
			rate, err := strconv.Atoi(arg)
			if err != nil {
				return err
			}
			link.SetRate(rate)
		case "pending":
			fmt.Println(pendingEvents())
			continue
		}
		fmt.Println(c.Watchers())
	}
	return nil
}

// pendingEvents is how many events the server holds for its clients, or -1 if it does not say.
func pendingEvents() int { return int(metric("etcd_debugging_mvcc_pending_events_total")) }

// metric returns the value of a gauge or a counter of this process, or -1.
func metric(name string) float64 {
	families, _ := prometheus.DefaultGatherer.Gather() // it returns what it could gather
	for _, f := range families {
		if f.GetName() == name {
			return f.GetMetric()[0].GetGauge().GetValue() + f.GetMetric()[0].GetCounter().GetValue()
		}
	}
	return -1
}

type server struct {
	b *testing.B
	// near is plain loopback, and far adds roundTrip.
	near, far string
	store     *clientv3.Client
	*process
	// resident is how many watchers a proxy keeps for itself.
	resident int
	// wedgeable is set behind grpc-proxy, which may hold a client's watchers until it is stopped.
	wedgeable bool
	// dialOptions are for the clients that are dialled from now on.
	dialOptions []grpc.DialOption
}

// process is this program in another part, which answers lines on stdin.
type process struct {
	commands io.Writer
	answers  *bufio.Reader
	// stop is also called when the benchmark ends.
	stop func()
}

func startProcess(b *testing.B, part string) *process {
	self, err := os.Executable()
	require.NoError(b, err)
	cmd := exec.Command(self)
	cmd.Env, cmd.Stderr = append(os.Environ(), serverEnv+"="+part), os.Stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(b, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, cmd.Start())
	stop := sync.OnceFunc(func() {
		require.NoError(b, stdin.Close())
		require.NoError(b, cmd.Wait())
	})
	b.Cleanup(stop)
	return &process{commands: stdin, answers: bufio.NewReader(stdout), stop: stop}
}

func (p *process) ask(b *testing.B, command string) (answer int) {
	_, err := fmt.Fprintln(p.commands, command)
	require.NoError(b, err)
	_, err = fmt.Fscanln(p.answers, &answer)
	require.NoError(b, err)
	return answer
}

func startServer(b *testing.B) *server {
	s := &server{b: b, process: startProcess(b, "etcd")}
	_, err := fmt.Fscanln(s.answers, &s.near, &s.far)
	require.NoError(b, err)
	s.store = s.dial(stock, s.near)
	b.Cleanup(func() { _ = s.store.Close() })
	return s
}

// tell sends a command, and returns the server's count of watchers.
func (s *server) tell(command string) (watchers int) { return s.ask(s.b, command) }

// awaitWatchers reports false if the count has not fallen to n within limit.
func (s *server) awaitWatchers(n int, limit time.Duration) bool {
	for deadline := time.Now().Add(limit); s.tell("count") > n+s.resident; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// dial returns a client that is connected.
func (s *server) dial(who client, endpoint string, opts ...watchstream.Option) *clientv3.Client {
	cli, err := clientv3.New(clientv3.Config{Endpoints: []string{endpoint}, Logger: zap.NewNop(), DialOptions: s.dialOptions})
	require.NoError(s.b, err)
	_, err = cli.Get(s.b.Context(), "/connect")
	require.NoError(s.b, err)
	if who == shared {
		opts = append(opts, watchstream.WithSharedPrefix(keyPrefix))
	}
	if who == ours || who == shared {
		cli.Watcher, err = watchstream.New(cli, opts...)
		require.NoError(s.b, err)
	}
	return cli
}

// hangUp closes cli, and waits until the server has let go of its watches.
func (s *server) hangUp(cli *clientv3.Client) {
	require.NoError(s.b, cli.Close())
	require.True(s.b, s.wedgeable || s.awaitWatchers(0, time.Minute))
}

func (s *server) put(key, value string) {
	_, err := s.store.Put(s.b.Context(), key, value)
	require.NoError(s.b, err)
}
