package embedtest

import (
	"context"
	"fmt"
	"net/url"
	"path/filepath"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.uber.org/zap"
	"golang.org/x/crypto/bcrypt"
)

// handoverTimeout bounds a transfer of leadership. Raft itself gives up after
// an election timeout.
const handoverTimeout = 2 * time.Second

// A Member is one server of a cluster. It keeps its addresses for the life of
// the cluster; while it is down they refuse connections.
type Member struct {
	cluster    *Cluster
	name       string
	learner    bool
	clientPort *port
	peerPort   *port
	faults     setting[memberFaults]

	// latest is the current or last run. It is set under cluster.lifecycle.
	latest atomic.Pointer[instance]
}

// Endpoint is the "host:port" that clients dial.
func (m *Member) Endpoint() string { return m.clientPort.addr }

// ID is the member's id, as in response headers. [Cluster.Replace] changes it.
func (m *Member) ID() uint64 { return uint64(m.Server().MemberID()) }

// Server is the member's server, or its last one while it is stopped. Each
// start makes a new one.
func (m *Member) Server() *etcdserver.EtcdServer { return m.latest.Load().etcd.Server }

// Stop cuts the member's connections, closes its in-process clients and stops
// it, keeping its data. A leader first hands over if it can, as etcd does on
// SIGTERM. Stopping a stopped member does nothing.
func (m *Member) Stop() {
	m.cluster.lifecycle.Lock()
	defer m.cluster.lifecycle.Unlock()
	m.handOver()
	if err := m.stop(); err != nil {
		m.cluster.opts.logger.Warn("stopped a member uncleanly", zap.Error(err))
	}
}

// Restart stops the member if it runs, and starts it on the same addresses and
// data. A partition or a lag stays in force.
//
// etcd takes no clients until it has joined a quorum. Restart waits for that,
// unless the member is partitioned or too few others run: then it returns at
// once and the member starts serving when it can. A lag prolongs the wait.
func (m *Member) Restart(ctx context.Context) error {
	c := m.cluster
	err := c.change(ctx, func() error {
		m.handOver()
		if err := m.stop(); err != nil {
			return err
		}
		return m.start(c.bootstrap)
	})
	if err == nil && !m.isPartitioned() {
		err = c.awaitServing(ctx)
	}
	return failed("restart "+m.name, err)
}

// NewLink starts a link to the member, which closes with the cluster.
func (m *Member) NewLink() (*Link, error) {
	l, err := NewLink(m.Endpoint())
	if err != nil {
		return nil, err
	}
	err = m.cluster.resources.add(resource{"a link to " + m.name, func() { _ = l.Close() }, l.closed})
	if err != nil {
		return nil, failed("link to "+m.name, err)
	}
	return l, nil
}

// running returns nil if the member is stopped.
func (m *Member) running() *instance {
	if in := m.latest.Load(); in != nil && in.ctx.Err() == nil {
		return in
	}
	return nil
}

func (m *Member) connected() bool { return m.running() != nil && !m.isPartitioned() }

func (m *Member) leads() bool { return uint64(m.Server().Leader()) == m.ID() }

// handOver moves leadership away from m, if m has it and another member can
// take it. If that fails, an election does the same more slowly.
func (m *Member) handOver() {
	if !m.connected() || !m.leads() || !m.cluster.hasQuorum() {
		return
	}
	for _, heir := range m.cluster.voters() {
		if s, _ := heir.lagShape(); heir == m || !heir.connected() || s != (shape{}) {
			continue
		}
		ctx, cancel := context.WithTimeout(m.cluster.ctx, handoverTimeout)
		defer cancel()
		if m.Server().MoveLeader(ctx, m.ID(), heir.ID()) == nil {
			_, _ = m.cluster.leader(ctx) // a write sent to the old leader would be lost
		}
		return
	}
}

func (m *Member) start(b bootstrap) error {
	in, err := startInstance(m, m.config(b), b.open)
	if err != nil {
		return fmt.Errorf("start %s: %w", m.name, err)
	}
	m.latest.Store(in)
	return nil
}

func (m *Member) stop() error {
	if in := m.running(); in != nil {
		return in.stop()
	}
	return nil
}

func (m *Member) dataDir() string { return filepath.Join(m.cluster.dir, m.name) }

func (m *Member) peerURL() *url.URL { return &url.URL{Scheme: "http", Host: m.peerPort.addr} }

func (m *Member) config(b bootstrap) *embed.Config {
	c := m.cluster
	cfg := embed.NewConfig()
	cfg.Name, cfg.Dir = m.name, m.dataDir()
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(c.opts.logger.Named(m.name))
	cfg.UnsafeNoFsync = true
	cfg.BcryptCost = uint(bcrypt.MinCost)

	clientURL := url.URL{Scheme: "http", Host: m.Endpoint()}
	if c.certs != nil {
		clientURL.Scheme, cfg.ClientTLSInfo = "https", c.certs.server
	}
	cfg.ListenClientUrls, cfg.AdvertiseClientUrls = nil, []url.URL{clientURL}
	cfg.ListenPeerUrls, cfg.AdvertisePeerUrls = nil, []url.URL{*m.peerURL()}

	cfg.InitialCluster, cfg.InitialClusterToken = initialCluster(c.voters()), b.token
	// The check would refuse a learner for the first five seconds.
	cfg.StrictReconfigCheck, cfg.MaxLearners = false, maxMembers

	// Several voters keep etcd's election timeout, which a loaded machine does
	// not trip. A lone voter cannot lose an election, so it need not wait for one.
	// In virtual time, waiting is free and ticks are not.
	switch {
	case c.virtual:
		cfg.TickMs, cfg.ElectionMs = 100, 1000
	case c.opts.members == 1:
		cfg.TickMs, cfg.ElectionMs = 10, 50
	default:
		cfg.TickMs, cfg.ElectionMs = 50, 1000
	}

	c.configureTokens(cfg)
	for _, edit := range c.opts.configure {
		edit(cfg)
	}
	return cfg
}
