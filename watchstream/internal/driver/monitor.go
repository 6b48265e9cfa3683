package driver

import (
	"context"
	"fmt"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/members"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// maxRefusedTicks caps the time for which no key is read after a refusal, so that a
	// revoked permission or a changed password causes no stream of failed requests.
	maxRefusedTicks = 60
	// replayTicks is the first limit on a replay. It doubles while the silence lasts,
	// so that in the end a replay outruns a connection that is really dead.
	replayTicks = 4
	// feedsPerRefresh stretches the cursor refresh of a large stream, for which the
	// server walks every watch under its store's lock.
	feedsPerRefresh = 100_000
)

// monitor looks after one stream across its sessions. It pings the stream, reads the
// cluster's revision, asks a [health.Detector] what to make of both, and has the
// endpoints surveyed when something looks wrong. Only the stream's goroutine uses it.
type monitor struct {
	stream   *stream
	router   *members.Router
	tick     time.Duration
	detector health.Detector

	ticks, refreshes <-chan time.Time // nil if turned off
	// The first counts ticks, and the others are the tick to wait for.
	now, nextRead, nextKey, nextSurvey int
	refusedTicks, replayTicks          int
	skippedRefreshes                   int

	read   job[reading]
	survey job[members.Verdict]
	// complaint is what the running survey is about.
	complaint members.Complaint
}

type reading struct {
	members.Reading
	before engine.Status
}

func newMonitor(s *stream) *monitor {
	m := &monitor{
		stream:      s,
		router:      s.pool.Router,
		tick:        s.pool.StallTimeout / health.TicksPerTimeout,
		replayTicks: replayTicks,
	}
	m.ticks, m.refreshes = time.Tick(m.tick), time.Tick(s.pool.CursorRefresh)
	return m
}

func (m *monitor) close() {
	m.read.abandon()
	m.abandonSurvey()
}

// follow returns when the session is done, or should be ended for the cause given: to
// move to a better link, or without one because the client is closed.
func (m *monitor) follow(sessionDone <-chan struct{}) (better *members.Link, cause error) {
	for {
		select {
		case <-sessionDone:
			return nil, nil
		case <-m.stream.established:
			m.onEstablished()
		case <-m.refreshes:
			m.refreshCursors()
		case r := <-m.read.result:
			m.read.finish()
			m.onReading(r)
		case v := <-m.survey.result:
			m.survey.finish()
			if better, cause = m.onVerdict(v); better != nil {
				return better, cause
			}
		case <-m.ticks:
			if m.router.ClientClosed() {
				return nil, errClientClosed
			}
			m.onTick()
		}
	}
}

func (m *monitor) status() (st engine.Status) {
	m.stream.locked(func() { st = m.stream.core.Status() })
	return st
}

// onEstablished forgets what was known of the last connection.
func (m *monitor) onEstablished() {
	if m.ticks == nil {
		return
	}
	m.close()
	m.detector = health.Detector{}
	m.nextRead, m.nextKey, m.nextSurvey = m.now+health.CheckEvery, 0, 0
	// A rollback can be proved only until new writes have made up for it.
	if st := m.status(); st.Head < st.Seen {
		m.startRead()
	}
}

func (m *monitor) refreshCursors() {
	m.skippedRefreshes++
	m.stream.locked(func() {
		if core := m.stream.core; m.skippedRefreshes > core.Status().Feeds/feedsPerRefresh {
			m.skippedRefreshes = 0
			core.Refresh()
		}
	})
}

func (m *monitor) onTick() {
	s := m.stream
	m.now++
	var st engine.Status
	var symptom health.Symptom
	s.locked(func() {
		st = s.core.Status()
		symptom = m.detector.Tick(st)
		if m.now%health.CheckEvery == 0 {
			s.core.Ping()
		}
		if symptom == health.None && st.Dialect != wire.Unknown {
			s.become(report.Connected, nil)
		}
	})
	if st.Dialect != wire.Unknown && m.now >= m.nextRead && !m.read.running() {
		m.startRead()
	}
	if symptom == health.None {
		m.abandonSurvey()
		m.replayTicks = replayTicks
	} else if m.now >= m.nextSurvey && !m.survey.running() {
		m.startSurvey(symptom, st)
	}
}

func (m *monitor) startRead() {
	s := m.stream
	var st engine.Status
	var link *members.Link
	var peer string
	s.locked(func() { st, link, peer = s.core.Status(), s.link, s.peer })
	// Without a cluster id it is not etcd behind the stream, and revisions prove nothing.
	if !m.router.CanRead() || st.ClusterID == 0 {
		return
	}
	if m.now < m.nextKey {
		st.ReadableKey = ""
	}
	m.nextRead = m.now + health.CheckEvery
	m.read.start(s.ctx, func(ctx context.Context) reading {
		return reading{m.router.Read(ctx, link, peer, st.ReadableKey, m.tick), st}
	})
}

func (m *monitor) onReading(r reading) {
	s := m.stream
	switch {
	case !r.Answered:
		m.detector.ReadLost()
	case r.Refused:
		m.detector.ReadAnswered(0)
		m.refusedTicks = min(2*m.refusedTicks+1, maxRefusedTicks)
		m.nextKey = m.now + m.refusedTicks
		s.locked(s.core.DoubtReadableKey)
	case r.ClusterID != r.before.ClusterID: // no key was read, or not from this cluster
		m.detector.ReadAnswered(0)
	default:
		m.refusedTicks = 0
		m.detector.ReadAnswered(r.Revision)
		s.locked(func() { s.core.Verify(r.before, r.Revision) })
	}
	// A stream that requires a leader is about to be ended by its member, as its callers expect.
	if r.PeerLeaderless && !requiresLeader(s.ctx) {
		m.detector.NoLeader()
	}
}

func (m *monitor) startSurvey(symptom health.Symptom, st engine.Status) {
	s := m.stream
	m.complaint = members.Complaint{Symptom: symptom, Status: st, Target: m.detector.Target(), Tick: m.tick}
	c := m.complaint
	s.locked(func() {
		c.Peer = s.peer
		if symptom == health.Silent {
			c.Replay, c.ReplayLimit = s.core.Replay(), time.Duration(m.replayTicks)*m.tick
		}
	})
	m.survey.start(s.ctx, func(ctx context.Context) members.Verdict { return m.router.Survey(ctx, s.ctx, c) })
}

func (m *monitor) abandonSurvey() { m.survey.abandon().Better.Close() }

func (m *monitor) onVerdict(v members.Verdict) (better *members.Link, cause error) {
	symptom := m.complaint.Symptom
	m.nextSurvey = m.now + health.CheckEvery
	if m.recovered() {
		v.Better.Close()
		return nil, nil
	}
	if v.Unfounded {
		m.detector.Acquit()
		m.nextSurvey = m.now + health.TicksPerTimeout
		if symptom == health.Silent {
			m.replayTicks *= 2
		}
		return nil, nil
	}
	cause = fmt.Errorf("watchstream: the stream %v", symptom)
	stall := cause
	if v.Better == nil {
		stall = fmt.Errorf("%w, and no endpoint is better", cause)
	}
	if symptom != health.Unconnected || (v.Better == nil && m.detector.Overdue()) {
		m.stream.locked(func() { m.stream.become(report.Stalled, stall) })
	}
	return v.Better, cause
}

// recovered reports whether the symptom went away while the survey ran.
func (m *monitor) recovered() bool {
	st, c := m.status(), m.complaint
	switch c.Symptom {
	case health.Unconnected:
		return st.Dialect != wire.Unknown
	case health.Silent:
		return st.Heard != c.Status.Heard
	case health.Behind:
		return st.Head >= m.detector.Target()
	default:
		return false
	}
}
