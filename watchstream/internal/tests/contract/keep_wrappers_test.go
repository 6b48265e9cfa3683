package contract

import (
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/client/v3/leasing"
	"go.etcd.io/etcd/client/v3/mirror"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.etcd.io/etcd/client/v3/naming/endpoints"
	"go.etcd.io/etcd/client/v3/naming/resolver"
	grpcresolver "google.golang.org/grpc/resolver"
)

func TestKeepNamespace(t *testing.T) {
	keep(t, except{"stock/inprocess": "the stock client gives all in-process watches one KeyValue"}, func(x *target) {
		w := namespace.NewWatcher(x.cli.Watcher, "/ns")
		defer x.close(w)
		first, second := w.Watch(x.Context(), "/k"), w.Watch(x.Context(), "/k")
		x.put("/k", "outside")
		x.put("/ns/k", "inside")
		for _, ch := range []clientv3.WatchChan{first, second} {
			kv := events(x.T, ch, 1)[0].Kv
			require.Equal(x, "/k=inside", string(kv.Key)+"="+string(kv.Value))
		}
	})
}

func TestKeepConcurrency(t *testing.T) {
	keep(t, except{"kine": noTxn}, func(x *target) {
		election := func() *concurrency.Election {
			session, err := concurrency.NewSession(x.cli)
			require.NoError(x, err)
			x.Cleanup(session.Orphan)
			return concurrency.NewElection(session, "/election")
		}
		ctx := bounded(x.T)
		first, second := election(), election()
		require.NoError(x, first.Campaign(ctx, "first"))
		leaders := second.Observe(ctx)
		leader, _ := await(x.T, leaders)
		require.Equal(x, "first", string(leader.Kvs[0].Value))

		won := make(chan error, 1)
		go func() { won <- second.Campaign(ctx, "second") }()
		require.NoError(x, first.Proclaim(ctx, "still first"))
		leader, _ = await(x.T, leaders)
		require.Equal(x, "still first", string(leader.Kvs[0].Value))
		require.Empty(x, won)

		require.NoError(x, first.Resign(ctx))
		err, _ := await(x.T, won)
		require.NoError(x, err)
		leader, _ = await(x.T, leaders)
		require.Equal(x, "second", string(leader.Kvs[0].Value))
	})
}

func TestKeepMirror(t *testing.T) {
	keep(t, nil, func(x *target) {
		syncer := mirror.NewSyncer(x.cli, "/m/", x.put("/m/old", ""))
		rev := x.put("/m/new", "")
		expect(x.T, syncer.SyncUpdates(x.Context()), rev)
	})
}

func TestKeepLeasing(t *testing.T) {
	keep(t, except{"kine": noTxn}, func(x *target) {
		leased := func() clientv3.KV {
			kv, stop, err := leasing.NewKV(x.cli, "/leases/")
			require.NoError(x, err)
			x.Cleanup(stop)
			return kv
		}
		reader, writer := leased(), leased()
		for _, value := range []string{"first", "second"} {
			put(x.T, writer, "/k", value) // the second waits for the reader to give up its lease
			resp, err := reader.Get(bounded(x.T), "/k")
			require.NoError(x, err)
			require.Equal(x, value, string(resp.Kvs[0].Value))
		}
	})
}

type resolved struct {
	grpcresolver.ClientConn
	states chan grpcresolver.State
}

func (r resolved) UpdateState(s grpcresolver.State) error {
	r.states <- s
	return nil
}

func TestKeepNamingResolver(t *testing.T) {
	keep(t, except{"kine": noTxn}, func(x *target) {
		builder, err := resolver.NewBuilder(x.cli)
		require.NoError(x, err)
		var service grpcresolver.Target
		service.URL.Path = "/service"
		conn := resolved{states: make(chan grpcresolver.State, 1)}
		r, err := builder.Build(service, conn, grpcresolver.BuildOptions{})
		require.NoError(x, err)
		defer r.Close()

		manager, err := endpoints.NewManager(x.store, "service")
		require.NoError(x, err)
		require.NoError(x, manager.AddEndpoint(bounded(x.T), "service/a", endpoints.Endpoint{Addr: "127.0.0.1:1"}))
		state, _ := await(x.T, conn.states)
		require.Equal(x, 1, len(state.Endpoints)+len(state.Addresses))
	})
}
