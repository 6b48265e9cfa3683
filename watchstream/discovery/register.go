package discovery

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/naming/endpoints"
	"go.uber.org/zap"
)

// closeTimeout is how long a backend's shutdown may wait for etcd.
const closeTimeout = 5 * time.Second

var errNotRenewed = errors.New("the lease was not renewed")

// A Registration keeps one backend's record in etcd until it is closed.
type Registration struct {
	cli        *clientv3.Client
	key, value string
	ttl        int64 // in seconds
	log        *zap.Logger

	// lease is NoLease until one is granted, and again once etcd says that it is gone.
	// It belongs to Register, then to keep, then to Close.
	lease clientv3.LeaseID
	// close stops keep and revokes the lease, once.
	close func() error
}

// Register writes a backend's record and keeps it in etcd until Close. The key is
// the service's name, a slash and a name for the backend, as for etcd's
// endpoints.Manager. The record has a lease, so it goes ttl after the process
// dies. etcd counts ttl in whole seconds, and it is rounded up.
//
// Register returns once the record is written. It retries while etcd is
// unavailable, until ctx ends. After that ctx has no effect, but for its values.
//
// If the lease is lost or the record deleted, the record is put back. The latest
// Register of a key wins: an earlier registration neither overwrites nor removes
// that record, and puts its own back if the key falls free. Failures are logged
// to cli's logger and retried with backoff.
func Register(ctx context.Context, cli *clientv3.Client, key string, endpoint endpoints.Endpoint, ttl time.Duration) (*Registration, error) {
	r, err := register(ctx, cli, key, endpoint, ttl)
	if err != nil {
		return nil, fmt.Errorf("discovery: registering %q: %w", key, err)
	}
	return r, nil
}

func register(ctx context.Context, cli *clientv3.Client, key string, endpoint endpoints.Endpoint, ttl time.Duration) (*Registration, error) {
	switch {
	case cli == nil || cli.KV == nil || cli.Lease == nil:
		return nil, errors.New("the client is nil or has no KV or Lease: make one with clientv3.New")
	case strings.LastIndex(key, "/") < 1:
		return nil, errors.New("no target resolves to this key: write it as service/backend")
	case endpoint.Addr == "":
		return nil, errors.New("the endpoint has no Addr")
	case ttl < time.Second:
		return nil, fmt.Errorf("the ttl is %v, and must be at least 1s", ttl)
	}
	value, err := encode(endpoint)
	if err != nil {
		return nil, fmt.Errorf("the endpoint's Metadata cannot be written as JSON: %w", err)
	}
	open, log := lifeOf(cli)
	if open.Err() != nil {
		return nil, errClientClosed
	}
	r := &Registration{cli: cli, key: key, value: value, ttl: int64(math.Ceil(ttl.Seconds())), log: log.With(zap.String("key", key))}

	// If this fails after all, a record that did get written goes with its lease.
	if err := persist(ctx, func(ctx context.Context) error { return r.put(ctx) }); err != nil {
		return nil, err
	}

	ctx = context.WithoutCancel(ctx)
	keeping, stop := context.WithCancel(ctx)
	forget := context.AfterFunc(open, stop)
	var running sync.WaitGroup
	running.Go(func() { r.keep(keeping) })
	r.close = sync.OnceValue(func() error {
		forget()
		stop()
		running.Wait()
		if open.Err() != nil {
			return errClientClosed
		}
		return r.revoke(ctx)
	})
	return r, nil
}

// Close removes the record, unless a later registration has taken the key. It
// waits up to 5 s for etcd. If it returns an error, the record goes when its
// lease expires. Call it before closing the client. It is idempotent.
func (r *Registration) Close() error {
	if err := r.close(); err != nil {
		return fmt.Errorf("discovery: removing %q: %w", r.key, err)
	}
	return nil
}

// keep renews the lease and restores the record until ctx ends.
func (r *Registration) keep(ctx context.Context) {
	retry := newRetry()
	for {
		err := r.renew(ctx, retry.Reset)
		for err != nil {
			if ctx.Err() != nil {
				return
			}
			r.log.Warn("the record may be missing; retrying", zap.Error(err))
			retry.Sleep(ctx)
			err = attempt(ctx, r.regain)
		}
	}
}

// renew keeps the lease alive and returns why it no longer can. At each renewal it looks for
// the record, which someone may have deleted, and then calls renewed.
func (r *Registration) renew(ctx context.Context, renewed func()) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	renewals, err := r.cli.KeepAlive(ctx, r.lease)
	if err != nil {
		return err
	}
	for range renewals {
		err := attempt(ctx, r.restore)
		if r.lease == clientv3.NoLease {
			return err
		}
		// No other failure is a reason to stop renewing.
		if err != nil && ctx.Err() == nil {
			r.log.Warn("cannot check the record", zap.Error(err))
		}
		renewed()
	}
	return errNotRenewed
}

// regain finds out whether the lease is gone, and if so puts the record back under a new one.
// A lease often outlives an outage, because a new leader gives each its full time again.
func (r *Registration) regain(ctx context.Context) error {
	if r.lease != clientv3.NoLease {
		resp, err := r.cli.TimeToLive(ctx, r.lease)
		if err != nil || resp.TTL >= 0 {
			return err
		}
		r.lease = clientv3.NoLease
	}
	return r.putIfFree(ctx)
}

// restore puts the record back if the key is free. It looks first, since a member can answer
// that alone, whereas even a transaction that writes nothing goes through the whole cluster.
func (r *Registration) restore(ctx context.Context) error {
	resp, err := r.cli.Get(ctx, r.key, clientv3.WithSerializable(), clientv3.WithCountOnly())
	if err != nil || resp.Count > 0 {
		return err
	}
	return r.putIfFree(ctx)
}

func (r *Registration) putIfFree(ctx context.Context) error {
	return r.put(ctx, clientv3.Compare(clientv3.CreateRevision(r.key), "=", 0))
}

// put writes the record if the conditions hold. It gets a lease first if there is none.
func (r *Registration) put(ctx context.Context, conditions ...clientv3.Cmp) error {
	if r.lease == clientv3.NoLease {
		granted, err := r.cli.Grant(ctx, r.ttl)
		if err != nil {
			return err
		}
		r.lease = granted.ID
	}
	_, err := r.cli.Txn(ctx).If(conditions...).Then(clientv3.OpPut(r.key, r.value, clientv3.WithLease(r.lease))).Commit()
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		r.lease = clientv3.NoLease
	}
	return err
}

// revoke removes the record by way of its lease, which spares a successor's: that has a lease
// of its own. It also stops a put that is still on its way.
func (r *Registration) revoke(ctx context.Context) error {
	if r.lease == clientv3.NoLease {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	return persist(ctx, func(ctx context.Context) error {
		if _, err := r.cli.Revoke(ctx, r.lease); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return err
		}
		return nil
	})
}
