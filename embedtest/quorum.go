package embedtest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/server/v3/auth"
	"go.etcd.io/etcd/server/v3/etcdserver"
	etcderrors "go.etcd.io/etcd/server/v3/etcdserver/errors"
)

// pollInterval paces waits for states that etcd does not announce.
const pollInterval = 2 * time.Millisecond

var (
	errNoLeader  = errors.New("the connected members have no leader")
	errNoVersion = errors.New("the cluster has not decided its version")
)

// passingErrors are those after which a request is worth repeating.
var passingErrors = []error{
	errStopped, errNoVersion,
	auth.ErrInvalidAuthToken, auth.ErrAuthOldRevision,
	etcderrors.ErrStopped, etcderrors.ErrCanceled, etcderrors.ErrNoLeader, etcderrors.ErrLeaderChanged,
	etcderrors.ErrTimeout, etcderrors.ErrTimeoutDueToLeaderFail, etcderrors.ErrTimeoutDueToConnectionLost,
	context.Canceled, context.DeadlineExceeded,
}

// Leader waits until all running members outside a partition follow one of
// themselves, and returns that one. Without a quorum it waits until ctx ends.
func (c *Cluster) Leader(ctx context.Context) (*Member, error) {
	m, err := c.leader(ctx)
	return m, failed("find the leader", err)
}

func (c *Cluster) leader(ctx context.Context) (leader *Member, err error) {
	err = c.poll(ctx, func() error {
		members := c.connected()
		i := slices.IndexFunc(members, (*Member).leads)
		if i < 0 || !c.hasQuorum() {
			return errNoLeader
		}
		for _, m := range members {
			if uint64(m.Server().Leader()) != members[i].ID() {
				return fmt.Errorf("%s does not follow %s", m.name, members[i].name)
			}
		}
		leader = members[i]
		return nil
	})
	return leader, err
}

func (c *Cluster) connected() []*Member {
	return slices.DeleteFunc(c.all(), func(m *Member) bool { return !m.connected() })
}

func (c *Cluster) hasQuorum() bool {
	voters := slices.DeleteFunc(c.connected(), func(m *Member) bool { return m.learner })
	return len(voters) > c.opts.members/2
}

// awaitServing waits until the connected members take clients, for as long as
// they have the quorum to get there.
func (c *Cluster) awaitServing(ctx context.Context) error {
	var broken error
	err := c.poll(ctx, func() error {
		if !c.hasQuorum() {
			return nil
		}
		for _, m := range c.connected() {
			in := m.latest.Load()
			select {
			case <-in.ready:
				if in.readyErr != nil && in.ctx.Err() == nil {
					broken = fmt.Errorf("%s: %w", m.name, in.readyErr)
					return nil
				}
			default:
				return fmt.Errorf("%s is not serving", m.name)
			}
		}
		return nil
	})
	return errors.Join(err, broken)
}

// onLeader runs f on the leader as root, again after each passing error. So f
// must take it well if an earlier attempt had its effect.
func (c *Cluster) onLeader(ctx context.Context, f func(context.Context, *etcdserver.EtcdServer) error) error {
	var result error
	err := c.poll(ctx, func() error {
		leader, err := c.leader(ctx)
		if err != nil {
			result = err
			return nil
		}
		err = leader.latest.Load().asRoot(ctx, f)
		if slices.ContainsFunc(passingErrors, func(passing error) bool { return errors.Is(err, passing) }) {
			return err
		}
		result = err
		return nil
	})
	return errors.Join(err, result)
}

// commit is onLeader, and then waits for the connected members to apply what f did.
func (c *Cluster) commit(ctx context.Context, f func(context.Context, *etcdserver.EtcdServer) error) error {
	var index uint64
	err := c.onLeader(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) error {
		err := f(ctx, s)
		index = s.CommittedIndex()
		return err
	})
	if err != nil {
		return err
	}
	return c.poll(ctx, func() error {
		for _, m := range c.connected() {
			if m.Server().AppliedIndex() < index {
				return fmt.Errorf("%s is behind", m.name)
			}
		}
		return nil
	})
}

// poll waits until obstacle returns nil. If ctx ends first, the error names the
// last obstacle.
func (c *Cluster) poll(ctx context.Context, obstacle func() error) error {
	for {
		if err := c.usable(); err != nil {
			return err
		}
		err := obstacle()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(pollInterval):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}

// ignore drops the error with which etcd says that the work is already done.
func ignore(err, done error) error {
	if errors.Is(err, done) {
		return nil
	}
	return err
}
