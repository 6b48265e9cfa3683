package embedtest

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"
)

// A bootstrap is one founding of the cluster.
type bootstrap struct {
	token string        // with the voters' peer URLs, it decides the cluster id
	open  chan struct{} // closed once clients may come in
}

// AddLearner adds a member that replicates but does not vote, and returns when
// it serves. It refuses watches and all else but status and serializable reads.
func (c *Cluster) AddLearner(ctx context.Context) (*Member, error) {
	var m *Member
	err := c.change(ctx, func() (err error) {
		if m, err = c.addMember(true); err != nil {
			return err
		}
		if err := c.join(ctx, m); err != nil {
			c.removeLastMember()
			return err
		}
		return nil
	})
	if err == nil {
		err = c.awaitServing(ctx)
	}
	if err != nil {
		return nil, failed("add a learner", err)
	}
	return m, nil
}

// Replace puts an empty cluster with another cluster id at the same addresses.
// All members run afterwards, with no partition or lag; root is the only user.
func (c *Cluster) Replace(ctx context.Context) error {
	return failed("replace the cluster", c.change(ctx, func() error { return c.boot(ctx, nil) }))
}

// boot founds the cluster anew, empty or from a snapshot.
func (c *Cluster) boot(ctx context.Context, from *Snapshot) error {
	if err := c.stopAll(); err != nil {
		return err
	}
	c.bootstrap = bootstrap{token: rand.Text(), open: make(chan struct{})}
	if from != nil {
		c.bootstrap.token = from.token
	}
	err := c.found(ctx, from)
	// No client has seen the cluster before it had its users.
	close(c.bootstrap.open)
	if err != nil {
		return err
	}
	if err := c.awaitServing(ctx); err != nil {
		return err
	}
	return c.logInAgain(ctx)
}

func (c *Cluster) found(ctx context.Context, from *Snapshot) error {
	for _, m := range c.all() {
		m.Heal()
		m.Lag(0)
		if err := os.RemoveAll(m.dataDir()); err != nil {
			return err
		}
		if from != nil && !m.learner {
			if err := from.writeData(m); err != nil {
				return err
			}
		}
	}
	for _, m := range c.voters() {
		if err := m.start(c.bootstrap); err != nil {
			return err
		}
	}
	if c.opts.auth && from == nil {
		if err := c.enableAuth(ctx); err != nil {
			return err
		}
	}
	for _, m := range c.all()[c.opts.members:] {
		if err := c.join(ctx, m); err != nil {
			return err
		}
	}
	return nil
}

// join announces the learner m to the cluster and starts it.
func (c *Cluster) join(ctx context.Context, m *Member) error {
	now := time.Now()
	learner := membership.NewMemberAsLearner("", types.URLs{*m.peerURL()}, "", &now)
	var clusterID types.ID
	err := c.commit(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) error {
		if s.ClusterVersion() == nil {
			return errNoVersion
		}
		clusterID = s.Cluster().ID()
		_, err := s.AddMember(ctx, *learner)
		return ignore(err, membership.ErrIDExists)
	})
	if err != nil {
		return err
	}
	if err := m.writeEmptyLog(learner.ID, clusterID); err != nil {
		return err
	}
	return m.start(c.bootstrap)
}

// writeEmptyLog tells a new member its ids, and leaves the rest to the leader. Without a log it would
// ask its peers for them as it starts, which is before it can reach them in virtual time.
func (m *Member) writeEmptyLog(id, clusterID types.ID) error {
	// This is an etcdserverpb.Metadata, whose Go type differs between etcd's versions.
	const idField, clusterIDField = 1 << 3, 2 << 3
	metadata := binary.AppendUvarint([]byte{idField}, uint64(id))
	metadata = binary.AppendUvarint(append(metadata, clusterIDField), uint64(clusterID))

	dir := datadir.ToWALDir(m.dataDir())
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return err
	}
	log, err := wal.Create(m.cluster.opts.logger, dir, metadata)
	if err != nil {
		return err
	}
	return log.Close()
}

func (c *Cluster) stopAll() error {
	var errs []error
	for _, m := range c.all() {
		errs = append(errs, m.stop())
	}
	return errors.Join(errs...)
}

func (c *Cluster) addMember(learner bool) (*Member, error) {
	clientPort, err := reservePort()
	if err != nil {
		return nil, err
	}
	peerPort, err := reservePort()
	if err != nil {
		clientPort.release()
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	name := fmt.Sprintf("member-%d", len(c.members))
	m := &Member{cluster: c, name: name, learner: learner, clientPort: clientPort, peerPort: peerPort}
	c.members = append(c.members, m)
	return m, nil
}

func (c *Cluster) removeLastMember() {
	c.mu.Lock()
	defer c.mu.Unlock()
	last := len(c.members) - 1
	c.members[last].releasePorts()
	c.members = c.members[:last]
}

func (m *Member) releasePorts() {
	m.clientPort.release()
	m.peerPort.release()
}

// memberAt returns nil if no member has the peer URL.
func (c *Cluster) memberAt(peerURL string) *Member {
	for _, m := range c.all() {
		if m.peerURL().String() == peerURL {
			return m
		}
	}
	return nil
}

func initialCluster(members []*Member) string {
	var pairs []string
	for _, m := range members {
		pairs = append(pairs, m.name+"="+m.peerURL().String())
	}
	return strings.Join(pairs, ",")
}
