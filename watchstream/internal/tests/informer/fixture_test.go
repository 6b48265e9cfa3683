package informer

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/informer"
	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

const (
	prefix = "p/"
	// patience only turns a hang into a failure.
	patience = 5 * time.Minute
)

// A watcherKind installs a Watcher in a stock client.
type watcherKind func(testing.TB, *clientv3.Client)

func stock(testing.TB, *clientv3.Client) {}

func ours(tb testing.TB, cli *clientv3.Client) {
	w, err := watchstream.New(cli)
	require.NoError(tb, err)
	require.NoError(tb, cli.Watcher.Close())
	cli.Watcher = w
}

// onBothWatchers runs test in virtual time, once with each kind of Watcher.
func onBothWatchers(t *testing.T, test func(*testing.T, watcherKind)) {
	t.Parallel()
	for name, kind := range map[string]watcherKind{"watchstream": ours, "stock": stock} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { test(t, kind) })
		})
	}
}

func dial(tb testing.TB, c *embedtest.Cluster, kind watcherKind, opts ...embedtest.ClientOption) *clientv3.Client {
	cli, err := c.NewClient(opts...)
	require.NoError(tb, err)
	kind(tb, cli)
	tb.Cleanup(func() { _ = cli.Close() })
	return cli
}

// A fixture is a cluster, or a namespace of one, and its true contents.
type fixture struct {
	testing.TB
	ctx       context.Context
	cluster   *embedtest.Cluster
	namespace string
	kv        clientv3.KV
	// config is that of each informer that start starts. It has no heartbeat, which would upset the tests that count reads.
	config mirror.Config
}

func newFixture(tb testing.TB, c *embedtest.Cluster) *fixture {
	ctx, cancel := context.WithTimeout(tb.Context(), patience)
	tb.Cleanup(cancel)
	return &fixture{TB: tb, ctx: ctx, cluster: c, kv: c.Client().KV, config: mirror.Config{Log: zap.NewNop(), Backlog: 16 << 20}}
}

// namespacedFixture is a namespace of a new cluster of one member.
func namespacedFixture(tb testing.TB) *fixture {
	return newFixture(tb, embedtest.Start(tb)).inNamespace("/own/")
}

// inNamespace returns a fixture for a namespace of f's cluster.
func (f *fixture) inNamespace(name string) *fixture {
	confined := newFixture(f.TB, f.cluster)
	confined.namespace, confined.kv = name, namespace.NewKV(confined.kv, name)
	return confined
}

func (f *fixture) client(kind watcherKind, opts ...embedtest.ClientOption) *clientv3.Client {
	return f.confine(dial(f, f.cluster, kind, opts...))
}

// confine puts cli in the fixture's namespace.
func (f *fixture) confine(cli *clientv3.Client) *clientv3.Client {
	if f.namespace != "" {
		cli.KV = namespace.NewKV(cli.KV, f.namespace)
		cli.Watcher = namespace.NewWatcher(cli.Watcher, f.namespace)
	}
	return cli
}

// start returns a synced informer on prefix, with the fixture's config.
func (f *fixture) start(cli *clientv3.Client) *informer.Informer {
	f.Helper()
	return f.startConfigured(cli, f.config)
}

func (f *fixture) startConfigured(cli *clientv3.Client, config mirror.Config) *informer.Informer {
	f.Helper()
	return f.synced((*informer.Informer)(mirror.Start(f.Context(), cli, prefix, config)))
}

// startAsUsersDo is start with the public options and their defaults, which include a heartbeat.
func (f *fixture) startAsUsersDo(cli *clientv3.Client, opts ...informer.Option) *informer.Informer {
	f.Helper()
	inf, err := informer.New(f.Context(), cli, prefix, opts...)
	require.NoError(f, err)
	return f.synced(inf)
}

func backlogs(inf *informer.Informer) (bytes, resyncsDue int) {
	return (*mirror.Mirror)(inf).Backlogs()
}

func (f *fixture) synced(inf *informer.Informer) *informer.Informer {
	f.Helper()
	f.Cleanup(inf.Stop)
	require.NoError(f, inf.WaitSynced(f.ctx))
	return inf
}

func put(name, value string) clientv3.Op { return clientv3.OpPut(prefix+name, value) }
func del(name string) clientv3.Op        { return clientv3.OpDelete(prefix + name) }

// elsewhere raises the revision and leaves the prefix quiet.
var elsewhere = clientv3.OpPut("q", "")

// write commits ops as one revision.
func (f *fixture) write(ops ...clientv3.Op) int64 {
	f.Helper()
	resp, err := f.kv.Txn(f.ctx).Then(ops...).Commit()
	require.NoError(f, err)
	return resp.Header.Revision
}

func (f *fixture) read(inf *informer.Informer, opts ...informer.ReadOption) *informer.Snapshot {
	f.Helper()
	s, err := inf.Snapshot(f.ctx, opts...)
	require.NoError(f, err)
	return s
}

// readLater begins a consistent read and returns a function that waits for it.
func (f *fixture) readLater(inf *informer.Informer) func() *informer.Snapshot {
	var s *informer.Snapshot
	done := make(chan error, 1)
	go func() {
		var err error
		s, err = inf.Snapshot(f.ctx)
		done <- err
	}()
	return func() *informer.Snapshot {
		f.Helper()
		require.NoError(f, <-done)
		return s
	}
}

func (f *fixture) reach(inf *informer.Informer, revision int64) *informer.Snapshot {
	f.Helper()
	s, err := inf.WaitRevision(f.ctx, revision)
	require.NoError(f, err)
	require.GreaterOrEqual(f, s.Revision(), revision)
	return s
}

func (f *fixture) until(what string, condition func() bool) {
	f.Helper()
	require.Eventually(f, condition, patience, 10*time.Millisecond, what)
}

// requireTrue checks a snapshot against etcd's own read at its revision, and
// that it holds the given "name=value" pairs.
func (f *fixture) requireTrue(s *informer.Snapshot, pairs ...string) {
	f.Helper()
	resp, err := f.kv.Get(f.ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(s.Revision()))
	require.NoError(f, err)
	require.Equal(f, keysOf(resp), slices.Collect(s.All()), "at revision %d", s.Revision())
	require.Equal(f, pairs, pairsOf(s.All()))
	require.Equal(f, len(pairs), s.Len())
}

func keysOf(resp *clientv3.GetResponse) (keys []informer.KeyValue) {
	for _, kv := range resp.Kvs {
		keys = append(keys, informer.KeyValue{
			Key: string(kv.Key), Value: string(kv.Value), Lease: clientv3.LeaseID(kv.Lease),
			CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version,
		})
	}
	return keys
}

func pair(kv informer.KeyValue) string { return kv.Key[len(prefix):] + "=" + kv.Value }

func pairsOf(keys iter.Seq[informer.KeyValue]) (pairs []string) {
	for kv := range keys {
		pairs = append(pairs, pair(kv))
	}
	return pairs
}

// A replica is the state that replaying changes gives.
type replica map[string]informer.KeyValue

// replay fails if a change does not follow from the earlier ones, or if the
// result is not the update's snapshot.
func (r replica) replay(u informer.Update) error {
	for _, c := range u.Changes {
		var want informer.KeyValue
		switch c.Type {
		case informer.Updated:
			want = c.Prev
		case informer.Deleted, informer.Resynced:
			want = c.KV
		}
		if had := r[c.Key()]; had != want || c.Type == informer.Updated && had.CreateRevision != c.KV.CreateRevision {
			return fmt.Errorf("revision %d: %+v does not follow from %+v", u.Snapshot.Revision(), c, had)
		}
		if r[c.Key()] = c.KV; c.Type == informer.Deleted {
			delete(r, c.Key())
		}
	}
	for kv := range u.Snapshot.All() {
		if r[kv.Key] != kv {
			return fmt.Errorf("revision %d: the snapshot has %+v and the replay %+v", u.Snapshot.Revision(), kv, r[kv.Key])
		}
	}
	if len(r) != u.Snapshot.Len() {
		return fmt.Errorf("revision %d: the snapshot has %d keys and the replay %d", u.Snapshot.Revision(), u.Snapshot.Len(), len(r))
	}
	return nil
}

// A subscription advances only when the test asks, so in between it is a slow subscriber.
type subscription struct {
	*fixture
	pull    func() (informer.Update, error, bool)
	replica replica
}

func (f *fixture) subscribe(inf *informer.Informer, opts ...informer.SubscribeOption) *subscription {
	pull, stop := iter.Pull2(inf.Updates(f.ctx, opts...))
	f.Cleanup(stop)
	return &subscription{fixture: f, pull: pull, replica: replica{}}
}

// next returns an update, and its changes in the form "added name=value".
func (s *subscription) next() (u informer.Update, changes []string) {
	s.Helper()
	u, err, _ := s.pull()
	require.NoError(s, err)
	require.NoError(s, s.replica.replay(u))
	for _, c := range u.Changes {
		changes = append(changes, c.Type.String()+" "+pair(c.KV))
	}
	return u, changes
}

func (s *subscription) expect(changes ...string) informer.Update {
	s.Helper()
	u, got := s.next()
	require.Equal(s, changes, got)
	return u
}
