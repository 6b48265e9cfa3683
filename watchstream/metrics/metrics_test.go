package metrics

import (
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve/servemetrics"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// idleCollector is that of a Watcher without a server. internal/tests/api has the tests that need one.
func idleCollector() prometheus.Collector { return NewCollector(watchstream.NewFromWatchClient(nil)) }

func TestEveryFieldOfStatsHasOneMetricOfItsKind(t *testing.T) {
	for field := range reflect.TypeFor[watchstream.Stats]().Fields() {
		var stats watchstream.Stats
		want := prometheus.GaugeValue
		if v := reflect.ValueOf(&stats).Elem().FieldByIndex(field.Index); v.CanUint() {
			want = prometheus.CounterValue
			v.SetUint(1)
		} else {
			v.SetInt(1)
		}
		var kinds []prometheus.ValueType
		for _, m := range all {
			if m.value(stats) != 0 {
				kinds = append(kinds, m.kind)
			}
		}
		require.Equal(t, []prometheus.ValueType{want}, kinds, field.Name)
	}
}

func TestNamesPassPromlint(t *testing.T) {
	problems, err := testutil.CollectAndLint(idleCollector())
	require.NoError(t, err)
	require.Empty(t, problems)
}

func TestTwoWatchersShareARegistryUnderALabel(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	for _, name := range []string{"config", "locks"} {
		labelled := prometheus.WrapRegistererWith(prometheus.Labels{"watcher": name}, registry)
		require.NoError(t, labelled.Register(idleCollector()))
	}
	n, err := testutil.GatherAndCount(registry, "watchstream_watches")
	require.NoError(t, err)
	require.Equal(t, 2, n)
}

func TestANilWatcherFailsToRegister(t *testing.T) {
	require.ErrorIs(t, prometheus.NewRegistry().Register(NewCollector(nil)), errNoWatcher)
}

func TestTheManualNamesExactlyTheMetricsThatExist(t *testing.T) {
	page, err := os.ReadFile("../../docs/metrics.md")
	require.NoError(t, err)
	// Some metrics have no series while there is no server, so the names come from their descriptions.
	descs := make(chan *prometheus.Desc, 100)
	idleCollector().Describe(descs)
	servemetrics.NewCollector().Describe(descs)
	close(descs)
	var exported []string
	for desc := range descs {
		name := regexp.MustCompile(`fqName: "(\w+)"`).FindStringSubmatch(desc.String())[1]
		exported = append(exported, name)
		require.True(t, strings.Contains(string(page), "| `"+name+"` |"), "%s is not in the table", name)
	}
	for _, name := range regexp.MustCompile(`(watchstream|grpc_server)_\w+`).FindAllString(string(page), -1) {
		require.Contains(t, exported, name)
	}
}
