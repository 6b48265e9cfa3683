package bench

import (
	"bufio"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

var (
	idleClients = flag.Int("idle-clients", 1500, "how many clients BenchmarkIdleFleet runs")
	idleFor     = flag.Duration("idle-for", 20*time.Second, "how long BenchmarkIdleFleet measures each fleet")
)

// serveCluster is the process of three members. It answers each line on stdin with the microseconds of
// CPU that it has used, and ends with stdin.
func serveCluster() error {
	c, err := embedtest.New(embedtest.WithMembers(3))
	if err != nil {
		return err
	}
	defer c.Close() //nolint:errcheck // the process is ending
	fmt.Println(strings.Join(c.Endpoints(), ","))
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		fmt.Println(int(metric("process_cpu_seconds_total") * 1e6))
	}
	return nil
}

// BenchmarkIdleFleet measures what clients with one quiet watch each cost three members.
func BenchmarkIdleFleet(b *testing.B) {
	cluster := startProcess(b, "cluster")
	var endpoints string
	_, err := fmt.Fscanln(cluster.answers, &endpoints)
	require.NoError(b, err)
	cfg := clientv3.Config{Endpoints: strings.Split(endpoints, ","), Logger: zap.NewNop()}

	coresFor := func(connect func(clientv3.Config) (*clientv3.Client, error)) float64 {
		for range *idleClients {
			cli, err := connect(cfg)
			require.NoError(b, err)
			defer cli.Close() //nolint:errcheck // it reports only that its watch was open
			require.True(b, (<-cli.Watch(b.Context(), "/quiet", clientv3.WithCreatedNotify())).Created)
		}
		time.Sleep(*idleFor / 4) // for what a client does once
		began, spent := time.Now(), cluster.ask(b, "cpu")
		time.Sleep(*idleFor)
		return float64(cluster.ask(b, "cpu")-spent) / float64(time.Since(began).Microseconds())
	}
	stock := coresFor(clientv3.New)
	ours := coresFor(func(cfg clientv3.Config) (*clientv3.Client, error) { return watchstream.NewClient(cfg) })
	percent := func(cores float64) string { return fmt.Sprintf("%.1f%%", 100*cores) }
	addRow(fmt.Sprintf("%d idle clients: the share of a core that three members use", *idleClients),
		percent(stock), percent(ours), fmt.Sprintf("%.1fx as much", ours/stock))
}
