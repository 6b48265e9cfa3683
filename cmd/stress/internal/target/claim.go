package target

import (
	"context"
	"errors"
	"fmt"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// LeaseSeconds is how long the keys outlive a stress that could not clean up.
const LeaseSeconds = 60

// ErrPrefix is wrapped by the errors that another --prefix would mend.
var ErrPrefix = errors.New("choose another --prefix")

// A Claim is the right to write under a prefix that was empty.
//
// Every key is written with the claim's lease. Revoking it removes those keys
// and no others, and makes a write that is still in flight fail.
type Claim struct {
	// Lease is the lease to write with.
	Lease clientv3.LeaseID
	// ServerVersion is "unknown" if the user may not ask for it.
	ServerVersion string

	config Config
	client *clientv3.Client
}

// Acquire connects, logs in and claims prefix. The caller releases the claim.
func Acquire(ctx context.Context, config Config, prefix string) (*Claim, error) {
	anonymous, err := config.Connect(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot connect to %s: %w", strings.Join(config.Endpoints, ","), err)
	}
	_ = anonymous.Close()
	client, err := logIn(ctx, config)
	if err != nil {
		return nil, fmt.Errorf("cannot log in as %q: %w", config.User, err)
	}
	c := &Claim{config: config, client: client, ServerVersion: "unknown"}
	if err := c.take(ctx, prefix); err != nil {
		// Nothing was written if take failed, or else the lease expires.
		_ = c.Release()
		return nil, explain(err, config, prefix)
	}
	ctx, cancel := context.WithTimeout(ctx, config.CommandTimeout)
	defer cancel()
	if s, err := pb.NewMaintenanceClient(client.ActiveConnection()).Status(ctx, &pb.StatusRequest{}); err == nil {
		c.ServerVersion = s.GetVersion()
	}
	return c, nil
}

// logIn gives up when ctx ends. The client outlives ctx, to clean up after Ctrl-C.
func logIn(ctx context.Context, config Config) (*clientv3.Client, error) {
	life, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, giveUp)()
	return config.newClient(life)
}

func (c *Claim) take(ctx context.Context, prefix string) error {
	ctx, cancel := context.WithTimeout(ctx, c.config.CommandTimeout)
	defer cancel()
	lease, err := c.client.Grant(ctx, LeaseSeconds)
	if err != nil {
		return err
	}
	c.Lease = lease.ID

	// One transaction, so that of two sessions that start together only one wins.
	txn, err := c.client.Txn(ctx).
		If(clientv3.Compare(clientv3.CreateRevision(prefix), "=", 0).WithPrefix()).
		Then(clientv3.OpPut(prefix+"claim", "in use by watchstream's stress", clientv3.WithLease(c.Lease))).
		Commit()
	if err != nil {
		return err
	}
	if !txn.Succeeded {
		return fmt.Errorf("the prefix %q already holds keys: %w", prefix, ErrPrefix)
	}

	// The client drops the answers that nobody reads, and stops when it is closed.
	_, err = c.client.KeepAlive(c.client.Ctx(), c.Lease)
	return err
}

func explain(err error, config Config, prefix string) error {
	switch {
	case errors.Is(err, ErrPrefix):
		return err
	case errors.Is(err, rpctypes.ErrUserEmpty):
		return errors.New("the cluster requires a login: give --user")
	case errors.Is(err, rpctypes.ErrPermissionDenied) && config.User == "":
		return fmt.Errorf("the cluster denies access to %q: give --user or %w", prefix, ErrPrefix)
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		return fmt.Errorf("user %q may not read and write %q: %w", config.User, prefix, ErrPrefix)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("the cluster took no write within --command-timeout (%v)", config.CommandTimeout)
	default:
		return fmt.Errorf("cannot write under %q: %w", prefix, err)
	}
}

// Release removes every key that was written with the claim's lease.
func (c *Claim) Release() error {
	defer func() { _ = c.client.Close() }()
	if c.Lease == clientv3.NoLease {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.config.CommandTimeout)
	defer cancel()
	if _, err := c.client.Revoke(ctx, c.Lease); err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return fmt.Errorf("could not remove the keys, which will expire within %d s: %w", LeaseSeconds, err)
	}
	return nil
}
