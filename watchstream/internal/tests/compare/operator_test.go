package compare

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
)

const (
	trickleInterval = 250 * time.Millisecond
	floodValueSize  = 4 << 10
	largeValueSize  = 256 << 10

	operatorTimeout = time.Second
	// operatorAttempts outlasts any outage that a schedule can have.
	operatorAttempts = 200
)

// An event is a write to a watched key.
type event struct {
	key      string
	revision int64
	label    label
}

// A label starts a value, and says in which part of the run it was written.
type label string

const (
	original label = "original"
	restored label = "restored" // revisions repeat after a restore
	last     label = "last"
)

// The operator writes the watched keys and runs the cluster. It talks to the leader, past the links.
type operator struct {
	t       *testing.T
	cluster *embedtest.Cluster
	clients map[*embedtest.Member]*clientv3.Client

	// turn guards the rest. It is not a mutex, since a wait for one would stop the bubble's clock.
	turn         chan struct{}
	label        label
	snapshot     *embedtest.Snapshot
	acknowledged []event
}

func newOperator(t *testing.T, cluster *embedtest.Cluster, plan schedule) *operator {
	o := &operator{
		t: t, cluster: cluster, clients: map[*embedtest.Member]*clientv3.Client{},
		turn: make(chan struct{}, 1), label: original,
	}
	sign := func(cfg *clientv3.Config) { cfg.DialOptions = append(cfg.DialOptions, signAs("operator")) }
	for _, m := range cluster.Members() {
		cli, err := cluster.NewClient(embedtest.Via(m.Endpoint()), sign)
		require.NoError(t, err)
		o.clients[m] = cli
	}
	if plan.does(readLarge) {
		o.insist(t.Context(), o.put(largeKey, largeValueSize))
	}
	return o
}

type request func(context.Context, *clientv3.Client) error

// try sends a request to the latest leader that any member knows of.
func (o *operator) try(ctx context.Context, send request) error {
	target, term := o.cluster.Member(0), uint64(0)
	for m := range o.clients {
		if server := m.Server(); server.Leader() == server.MemberID() && server.Term() > term {
			target, term = m, server.Term()
		}
	}
	ctx, cancel := context.WithTimeout(ctx, operatorTimeout)
	defer cancel()
	return send(ctx, o.clients[target])
}

func (o *operator) insist(ctx context.Context, send request) {
	err := o.try(ctx, send)
	for attempt := 1; err != nil && attempt < operatorAttempts; attempt++ {
		time.Sleep(operatorTimeout)
		err = o.try(ctx, send)
	}
	assert.NoError(o.t, err, "the operator's request")
}

func (o *operator) takeTurn() (release func()) {
	o.turn <- struct{}{}
	return func() { <-o.turn }
}

func (o *operator) put(key string, size int) request {
	return func(ctx context.Context, cli *clientv3.Client) error {
		resp, err := cli.Put(ctx, key, fmt.Sprintf("%s %s", o.label, strings.Repeat("x", size)))
		if err == nil {
			o.acknowledged = append(o.acknowledged, event{key, resp.Header.Revision, o.label})
		}
		return err
	}
}

// write stops at the first failure, since a schedule may leave the cluster without a quorum.
func (o *operator) write(ctx context.Context, key string, times, size int) {
	defer o.takeTurn()()
	for range times {
		if err := o.try(ctx, o.put(key, size)); err != nil {
			return
		}
	}
}

func (o *operator) trickle(ctx context.Context) {
	for ctx.Err() == nil {
		o.write(context.WithoutCancel(ctx), busyKey, 1, 0)
		time.Sleep(trickleInterval)
	}
}

// writeEveryKey gives every watch a last event, which tells one that is alive from one that is silent.
// It is one transaction, so that a watch of several keys gets it in one response.
func (o *operator) writeEveryKey(ctx context.Context) {
	defer o.takeTurn()()
	var puts []clientv3.Op
	for _, key := range watchedKeys() {
		puts = append(puts, clientv3.OpPut(key, string(last)))
	}
	o.insist(ctx, func(ctx context.Context, cli *clientv3.Client) error {
		_, err := cli.Txn(ctx).Then(puts...).Commit()
		return err
	})
}

// compact follows any flood that has begun. It may fail as a write may.
func (o *operator) compact(ctx context.Context) {
	defer o.takeTurn()()
	_ = o.try(ctx, func(ctx context.Context, cli *clientv3.Client) error {
		resp, err := cli.Get(ctx, idleKey)
		if err != nil {
			return err
		}
		_, err = cli.Compact(ctx, resp.Header.Revision)
		return err
	})
}

func (o *operator) setPassword(ctx context.Context, to string) {
	o.insist(ctx, func(ctx context.Context, cli *clientv3.Client) error {
		_, err := cli.UserChangePassword(ctx, user, to)
		return err
	})
}

func (o *operator) takeSnapshot(ctx context.Context) {
	defer o.takeTurn()()
	var err error
	o.snapshot, err = o.cluster.Snapshot(ctx)
	assert.NoError(o.t, err)
}

func (o *operator) restore(ctx context.Context) {
	defer o.takeTurn()()
	assert.NoError(o.t, o.cluster.Restore(ctx, o.snapshot))
	o.label = restored
	// Writes that follow at once should not fail for the sake of gRPC's backoff.
	for _, cli := range o.clients {
		cli.ActiveConnection().ResetConnectBackoff()
	}
}

// rolledBack reports whether a restore has undone e.
func (o *operator) rolledBack(e event) bool {
	return o.label == restored && e.label == original && e.revision > o.snapshot.Revision
}

// readAll returns the value of every key.
func (o *operator) readAll(ctx context.Context) map[string]string {
	values := map[string]string{}
	o.insist(ctx, func(ctx context.Context, cli *clientv3.Client) error {
		resp, err := cli.Get(ctx, "/", clientv3.WithPrefix())
		if err != nil {
			return err
		}
		for _, kv := range resp.Kvs {
			values[string(kv.Key)] = string(kv.Value)
		}
		return nil
	})
	return values
}
