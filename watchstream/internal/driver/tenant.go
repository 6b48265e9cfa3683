package driver

import (
	"fmt"
	"maps"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// symptomError is the cause of a stall or a move.
type symptomError health.Symptom

func (e symptomError) Error() string { return "watchstream: the stream " + health.Symptom(e).String() }

// Status implements [members.Tenant].
func (s *stream) Status() (st health.Status) {
	s.locked(func() { st = s.status() })
	return st
}

func (s *stream) status() health.Status {
	st := health.Status{
		Session: s.session.number, Member: s.session.member, Open: !s.session.opened.IsZero(),
		Handshake: s.session.handshake, RequiresLeader: s.requiresLeader,
	}
	s.core.Status(&st)
	return st
}

// Obey implements [members.Tenant].
func (s *stream) Obey(o health.Order) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	switch o.Action {
	case health.Probe:
		s.core.Probe()
	case health.Refresh:
		s.core.Refresh()
	case health.End:
		s.core.RolledBack(o.History, o.Err)
	case health.Report:
		s.diagnosed(o)
	case health.HandOver:
		if o.Session == s.session.number {
			s.core.HandOver()
		}
	case health.Move:
		s.move(o)
	}
}

func (s *stream) diagnosed(o health.Order) {
	connected := s.status().Dialect != wire.Unknown
	switch {
	case o.Symptom == health.None:
		if connected {
			s.become(report.Connected, nil)
		}
	case connected != (o.Symptom == health.Unconnected): // otherwise the stream has connected or broken since the order was made
		s.become(report.Stalled, fmt.Errorf("%w, and no endpoint is better", symptomError(o.Symptom)))
	}
}

func (s *stream) move(o health.Order) {
	if o.Session != s.session.number || s.session.cancel == nil {
		return
	}
	cause := symptomError(o.Symptom)
	if o.Symptom != health.Unconnected && o.Symptom != health.Removed {
		s.become(report.Stalled, cause)
	}
	s.session.cancel(cause)
}

// Readable implements [members.Tenant].
func (s *stream) Readable() (key string, token metadata.MD) {
	s.locked(func() { key = s.core.ReadableKey() })
	md, _ := metadata.FromOutgoingContext(s.ctx)
	maps.DeleteFunc(md, func(name string, _ []string) bool {
		return name != rpctypes.TokenFieldNameGRPC && name != rpctypes.TokenFieldNameSwagger
	})
	return key, md
}

// Unreadable implements [members.Tenant].
func (s *stream) Unreadable() { s.locked(s.core.DoubtReadableKey) }
