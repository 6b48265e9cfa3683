package proxy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inspect"
	"github.com/watchstream/etcdwatch/watchstream/metrics"
	"github.com/watchstream/etcdwatch/watchstream/serve"
	"github.com/watchstream/etcdwatch/watchstream/serve/servemetrics"
)

func (r *rig) get(h http.Handler, target string) string {
	r.Helper()
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, target, nil))
	require.Equal(r, http.StatusOK, w.Code, w.Body.String())
	return w.Body.String()
}

type page struct {
	Clients []struct {
		Name, Address string
		UserAgent     string  `json:"user_agent"`
		Age           float64 `json:"age_seconds"`
		Revision      int64   `json:"last_revision_sent"`
		Watches       int
		Blocked       bool
	}
	Watches []struct{ Key, State, Client string }
	Ended   []struct {
		Time                       time.Time
		Key, Client, Reason, Error string
	}
}

func (r *rig) page() (p page) {
	r.Helper()
	require.NoError(r, json.Unmarshal([]byte(r.get(inspect.Handler(r.proxy.Watcher), "/?format=json&limit=1000")), &p))
	return p
}

func (r *rig) scrape(more ...prometheus.Collector) string {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(append(more, metrics.NewCollector(r.proxy.Watcher))...)
	return r.get(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), "/")
}

func TestThePageTellsAFrozenClientFromAHealthyOne(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, withUsers(t), serve.ProxyConfig{})
		login, err := r.cluster.Client().Authenticate(r.ctx, "alice", "password")
		require.NoError(t, err)
		ctx := metadata.AppendToOutgoingContext(r.ctx, rpctypes.TokenFieldNameGRPC, login.Token)
		frozen := r.raw(ctx, r.proxy.Endpoint)
		frozen.ask(watchOf("/alice/k"))
		healthy := r.client(embedtest.AsUser("alice", "password"), func(c *clientv3.Config) {
			c.DialOptions = append(c.DialOptions, grpc.WithUserAgent("<script>"))
		})
		ch := healthy.Watch(r.ctx, "/alice/k")
		healthy.Watch(r.ctx, "/alice/later", clientv3.WithRev(1000))
		healthy.Watch(r.ctx, "/bob/<b>")
		revisions := r.fill("/alice/k", 8, 64*kib)
		r.expect(ch, revisions...)
		time.Sleep(2 * time.Second)

		p := r.page()
		require.Len(t, p.Clients, 2)
		stuck, well := p.Clients[0], p.Clients[1]
		require.Equal(t, []bool{true, false}, []bool{stuck.Blocked, well.Blocked})
		require.Equal(t, []int{1, 2}, []int{stuck.Watches, well.Watches})
		require.Less(t, stuck.Revision, revisions[7])
		require.Equal(t, revisions[7], well.Revision)
		require.GreaterOrEqual(t, well.Age, 2.0)
		require.NotEqual(t, stuck.Address, well.Address)
		require.Contains(t, well.UserAgent, "<script>")
		require.Equal(t, []struct{ Key, State, Client string }{
			{"/alice/k", "connected", stuck.Name}, {"/alice/later", "future revision", well.Name}, {"/alice/k", "connected", well.Name},
		}, p.Watches)
		require.Len(t, p.Ended, 1)
		require.Equal(t, []string{"/bob/<b>", "denied", well.Name}, []string{p.Ended[0].Key, p.Ended[0].Reason, p.Ended[0].Client})

		html := r.get(inspect.Handler(r.proxy.Watcher), "/")
		for _, shown := range []string{"&lt;script&gt;", "/bob/&lt;b&gt;", "blocked for 2", "permission denied", "</html>"} {
			require.Contains(t, html, shown)
		}
		require.NotContains(t, html+r.get(inspect.Handler(r.proxy.Watcher), "/?format=json"), login.Token)

		frozen.cancel()
		time.Sleep(time.Second)
		require.Len(t, r.page().Clients, 1)
	})
}

func TestTheLastHundredWatchesThatFailedAreKeptAndAllAreCounted(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, embedtest.Start(t), serve.ProxyConfig{Limits: []serve.Option{serve.WithMaxWatches(1)}})
		s := r.twins("/k", 1)
		for i := range 105 {
			require.True(t, s.ask(watchOf(fmt.Sprint("/", i))).Canceled)
		}
		r.writeAndCompact()
		require.NotZero(t, r.next(r.proxy.Watcher.Watch(r.ctx, "/own", clientv3.WithRev(1))).CompactRevision)

		ended := r.page().Ended
		require.Len(t, ended, 100)
		require.Equal(t, []string{"/own", "/104", "/6"}, []string{ended[0].Key, ended[1].Key, ended[99].Key})
		require.Contains(t, ended[0].Error, "compacted")
		require.Empty(t, ended[0].Client)
		require.True(t, ended[0].Time.After(ended[99].Time))
		require.Contains(t, r.scrape(), `watchstream_ended_watches_total{reason="limit"} 105`)
		require.Contains(t, r.scrape(), `watchstream_ended_watches_total{reason="compacted"} 1`)
	})
}

func TestCallsHaveEtcdsMetricsAndClientsMakeUpNoLabel(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		calls := servemetrics.NewCollector()
		r := rigOf(t, embedtest.Start(t), serve.ProxyConfig{ServerOptions: []grpc.ServerOption{calls.ServerOption()}})
		cli := r.client()
		first, second := cli.Watch(r.ctx, "/k"), cli.Watch(r.ctx, "/k")
		put, err := cli.Put(r.ctx, "/k", "")
		require.NoError(t, err)
		r.expect(first, put.Header.Revision)
		r.expect(second, put.Header.Revision)
		_, err = cli.Get(r.ctx, "/k", clientv3.WithRev(1000))
		require.Error(t, err)
		for _, method := range []string{"/etcdserverpb.KV/MadeUp", "/MadeUp/Range"} {
			require.Error(t, r.dial(r.proxy.Endpoint).Invoke(r.ctx, method, &pb.RangeRequest{}, &pb.RangeResponse{}))
		}

		got := r.scrape(calls)
		for _, line := range []string{
			`grpc_server_started_total{grpc_method="Watch",grpc_service="etcdserverpb.Watch",grpc_type="bidi_stream"} 1`,
			`grpc_server_msg_received_total{grpc_method="Watch",grpc_service="etcdserverpb.Watch",grpc_type="bidi_stream"} 2`,
			`grpc_server_msg_sent_total{grpc_method="Watch",grpc_service="etcdserverpb.Watch",grpc_type="bidi_stream"} 4`,
			`grpc_server_handled_total{grpc_code="OK",grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1`,
			`grpc_server_handled_total{grpc_code="OutOfRange",grpc_method="Range",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1`,
			`grpc_server_handled_total{grpc_code="Unimplemented",grpc_method="unknown",grpc_service="unknown",grpc_type="bidi_stream"} 2`,
			`grpc_server_handling_seconds_count{grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1`,
			`watchstream_delivered_events_total 2`,
			fmt.Sprintf(`watchstream_member_health{health="well",member=%q} 1`, r.cluster.Endpoints()[0]),
		} {
			require.Contains(t, got, line+"\n")
		}
		require.NotContains(t, got, "MadeUp")
	})
}

// These are the series that .ci/testdata/alerts_test.yml gives the alert for a lost quorum.
func TestALostQuorumShowsThoughEveryWatchRequiresALeader(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, embedtest.Start(t, embedtest.WithMembers(2)), serve.ProxyConfig{})
		ch := r.client().Watch(clientv3.WithRequireLeader(r.ctx), "/k")
		r.cluster.Member(1).Stop()
		resp := r.next(ch)
		require.Equal(t, rpctypes.ErrNoLeader, resp.Err())
		r.eventually("no member to be well", func(s watchstream.Stats) bool { return s.UnwellMembers == 2 })
		time.Sleep(20 * time.Second)
		got := r.scrape()
		for _, line := range []string{
			"watchstream_members 2", "watchstream_unwell_members 2", "watchstream_stalled_streams 0", `watchstream_ended_watches_total{reason="no_leader"} 1`,
		} {
			require.Contains(t, got, line+"\n")
		}
		require.Equal(t, 1, strings.Count(got, `health="no leader"`))
	})
}
