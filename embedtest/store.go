package embedtest

import (
	"context"
	"errors"
	"os"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
)

// Compact discards all history before the current revision, and returns that
// revision. It waits until every running member outside a partition has done
// so, a lagging one included.
func (c *Cluster) Compact(ctx context.Context) (rev int64, err error) {
	err = c.commit(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) (err error) {
		if rev, err = currentRevision(ctx, s); err != nil {
			return err
		}
		_, err = s.Compact(ctx, &pb.CompactionRequest{Revision: rev, Physical: true})
		return ignore(err, mvcc.ErrCompacted)
	})
	if err != nil {
		return 0, failed("compact", err)
	}
	return rev, nil
}

func currentRevision(ctx context.Context, s *etcdserver.EtcdServer) (int64, error) {
	resp, err := s.Range(ctx, &pb.RangeRequest{Key: []byte{0}, CountOnly: true})
	return resp.GetHeader().GetRevision(), err
}

// A Snapshot is a backup of a cluster's keys, history, leases and users. It
// lasts as long as that cluster and can be restored any number of times.
type Snapshot struct {
	// Revision is the revision that the cluster returns to.
	Revision int64

	cluster *Cluster
	path    string
	token   string
	bump    uint64
}

// Bumped returns a snapshot that is restored as with etcdutl's --bump-revision
// and --mark-compacted: its revision is higher by n, and all before is compacted.
func (snap *Snapshot) Bumped(n uint64) *Snapshot {
	bumped := *snap
	bumped.Revision += int64(n)
	bumped.bump += n
	return &bumped
}

// Snapshot takes a backup that holds every write acknowledged before the call.
func (c *Cluster) Snapshot(ctx context.Context) (*Snapshot, error) {
	snap := &Snapshot{cluster: c}
	err := c.change(ctx, func() error {
		snap.token = c.bootstrap.token
		return nil
	})
	if err == nil {
		err = c.onLeader(ctx, snap.take)
	}
	if err != nil {
		return nil, failed("take a snapshot", err)
	}
	return snap, nil
}

func (snap *Snapshot) take(ctx context.Context, s *etcdserver.EtcdServer) error {
	rev, err := currentRevision(ctx, s)
	if err != nil {
		return err
	}
	file, err := os.CreateTemp(snap.cluster.dir, "snapshot-")
	if err != nil {
		return err
	}
	data := s.Backend().Snapshot()
	_, err = data.WriteTo(file)
	if err := errors.Join(err, data.Close(), file.Close()); err != nil {
		return err
	}
	// Writes may have followed rev. The file's last key tells, unless a
	// compaction has removed it.
	status, err := snapshot.NewV3(snap.cluster.opts.logger).Status(file.Name())
	snap.path, snap.Revision = file.Name(), max(rev, status.Revision)
	return err
}

// Restore rolls the cluster back to snap, as etcdutl does after a disaster: the
// same addresses serve the snapshot's revision under the cluster id that it was
// taken with. All members run afterwards, with no partition or lag.
func (c *Cluster) Restore(ctx context.Context, snap *Snapshot) error {
	if snap == nil || snap.cluster != c {
		return errors.New("embedtest: restore: the snapshot must come from this cluster's Snapshot method")
	}
	return failed("restore", c.change(ctx, func() error { return c.boot(ctx, snap) }))
}

func (snap *Snapshot) writeData(m *Member) error {
	return snapshot.NewV3(snap.cluster.opts.logger).Restore(snapshot.RestoreConfig{
		SnapshotPath:        snap.path,
		Name:                m.name,
		OutputDataDir:       m.dataDir(),
		PeerURLs:            []string{m.peerURL().String()},
		InitialCluster:      initialCluster(snap.cluster.voters()),
		InitialClusterToken: snap.token,
		RevisionBump:        snap.bump,
		MarkCompacted:       snap.bump > 0,
		SkipHashCheck:       true, // only snapshots sent over gRPC carry a hash
	})
}
