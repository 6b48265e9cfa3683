package informer

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
	"github.com/watchstream/etcdwatch/watchstream/informer/informermetrics"
)

// scrape returns an informer's metrics, by the ends of their names.
func (f *fixture) scrape(inf *tagged) map[string]float64 {
	registry := prometheus.NewPedanticRegistry()
	require.NoError(f, registry.Register(informermetrics.NewCollector(inf.Informer)))
	families, err := registry.Gather()
	require.NoError(f, err)
	problems, err := promlint.NewWithMetricFamilies(families).Lint()
	require.NoError(f, err)
	require.Empty(f, problems)
	values := map[string]float64{}
	for _, family := range families {
		values[strings.TrimPrefix(family.GetName(), "watchstream_informer_")] = family.GetMetric()[0].GetGauge().GetValue()
	}
	return values
}

// requireStall waits for a failure to show in Status, the metrics and the log,
// and for a retry, which must not be logged. Nothing reads from inf.
func (f *fixture) requireStall(inf *tagged, reads *failedReads) informer.Status {
	f.Helper()
	warnings := func() int { return inf.logs.FilterLevelExact(zap.WarnLevel).Len() }
	f.until("the stall is logged", func() bool { return warnings() > 0 })
	f.until("it has retried", func() bool { return reads.failures.Load() >= 2 })

	status := inf.Status()
	require.True(f, status.Synced)
	require.Error(f, status.LastError)
	require.EqualValues(f, 1, f.scrape(inf)["stalled"])
	var lines []string
	for _, l := range inf.logs.All() {
		lines = append(lines, fmt.Sprintln(l.Time.Format(time.StampMilli), l.Level, l.Message, l.ContextMap()))
	}
	require.Equal(f, 1, warnings(), lines)
	require.Equal(f, 1, inf.logs.FilterMessageSnippet("is stalled").FilterField(zap.String("prefix", prefix)).Len())
	return status
}

func (f *fixture) requireRecovery(inf *tagged, stalled informer.Status) {
	f.Helper()
	f.until("it has recovered", func() bool {
		return inf.logs.FilterMessageSnippet("recovered").Len() > 0 && inf.Status().LastError == nil && f.scrape(inf)["stalled"] == 0
	})
	require.True(f, inf.Status().LastContact.After(stalled.LastContact))
	inf.logs.TakeAll()
}

// failedReads counts the reads of a client that fail.
type failedReads struct {
	clientv3.KV
	failures atomic.Int64
}

func countFailedReads(cli *clientv3.Client) *failedReads {
	r := &failedReads{KV: cli.KV}
	cli.KV = r
	return r
}

func (r *failedReads) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	resp, err := r.KV.Get(ctx, key, opts...)
	if err != nil {
		r.failures.Add(1)
	}
	return resp, err
}

func TestALostQuorumShowsAndClears(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, embedtest.Start(t, embedtest.WithMembers(3)))
		f.kv = f.via(stock, 0).KV
		// Stopping a leader would cause an election, and so perhaps a brief stall before the real one.
		f.until("the surviving member leads", func() bool {
			leader, err := f.cluster.Leader(f.ctx)
			survivor := f.cluster.Member(0)
			return err == nil && (leader == survivor || leader.Server().MoveLeader(f.ctx, leader.ID(), survivor.ID()) == nil)
		})
		f.write(elsewhere)
		subjects := map[*tagged]*failedReads{}
		for _, kind := range []watcherKind{ours, stock} {
			cli := f.via(kind, 0)
			reads := countFailedReads(cli)
			subjects[f.startTagged(cli)] = reads
		}

		f.cluster.Member(1).Stop()
		f.cluster.Member(2).Stop()
		stalled := map[*tagged]informer.Status{}
		for inf, reads := range subjects {
			stalled[inf] = f.requireStall(inf, reads)
			require.Equal(t, 1, inf.logs.FilterField(zap.Error(rpctypes.ErrNoLeader)).FilterLevelExact(zap.WarnLevel).Len())
		}

		require.NoError(t, f.cluster.Member(1).Restart(f.ctx))
		for inf, status := range stalled {
			f.requireRecovery(inf, status)
		}
		f.write(put("a", "1"))
		for inf := range subjects {
			f.until("the watch delivers again", func() bool { return inf.Status().Keys == 1 })
		}
	})
}

func TestARevokedPermissionShowsAndClears(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := newFixture(t, embedtest.Start(t, embedtest.WithAuth()))
		require.NoError(t, f.cluster.AddUser(f.ctx, "reader", "password", prefix))
		link, err := f.cluster.Member(0).NewLink()
		require.NoError(t, err)
		cli := f.client(kind, embedtest.AsUser("reader", "password"), embedtest.Via(link.Endpoint()))
		reads := countFailedReads(cli)
		inf := f.startTagged(cli)
		f.reach(inf.Informer, f.write(put("a", "0")))

		// etcd goes on serving a watch that is open, and refuses it once it has to reconnect.
		for _, reconnect := range []bool{false, true} {
			_, err = f.cluster.Client().UserRevokeRole(f.ctx, "reader", "reader")
			require.NoError(t, err)
			stalled := f.requireStall(inf, reads)
			require.ErrorIs(t, stalled.LastError, rpctypes.ErrPermissionDenied)
			if reconnect {
				link.Drop()
				f.until("the list is refused", func() bool { return inf.logs.FilterMessage("listing again").Len() > 1 })
				require.ErrorIs(t, f.requireStall(inf, reads).LastError, rpctypes.ErrPermissionDenied)
			}
			written := f.write(put("a", "1"))

			_, err = f.cluster.Client().UserGrantRole(f.ctx, "reader", "reader")
			require.NoError(t, err)
			f.requireRecovery(inf, stalled)
			reads.failures.Store(0)
			f.until("the copy has caught up", func() bool { return inf.Status().Revision >= written })
		}
	})
}

func TestAHeartbeatNoticesARollbackThatTheStockWatcherHides(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, embedtest.Start(t))
		backup, err := f.cluster.Snapshot(f.ctx)
		require.NoError(t, err)
		f.write(put("a", "1"))
		sub := f.subscribe(f.startAsUsersDo(f.client(stock)))
		sub.expect("added a=1")

		require.NoError(t, f.cluster.Restore(f.ctx, backup))
		sub.expect("deleted a=1")
	})
}

func TestTheMetricsAreTheStatus(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		inf := f.startTagged(f.client(ours))
		expect := f.follow(inf)
		expect()
		began := time.Now()
		written := f.write(put("a", "1"), put("b", "1"), put("c", "secret"))
		expect("added a [1] []", "added b [1] []", "invalid c [] []")

		contact := inf.Status().LastContact
		require.WithinRange(t, contact, began, time.Now())
		require.Equal(t, map[string]float64{
			"synced": 1, "stalled": 0, "revision": float64(written), "keys": 3, "invalid_keys": 1,
			"last_contact_timestamp_seconds": float64(contact.UnixMilli()) / 1000,
		}, f.scrape(inf))
		require.ErrorContains(t, prometheus.NewRegistry().Register(informermetrics.NewCollector(nil)), "the Informer is nil")
	})
}
