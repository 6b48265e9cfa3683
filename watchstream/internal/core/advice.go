package core

import (
	"errors"
	"fmt"
	"maps"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// errBetterMember ends an attempt that the server has yet to answer.
var errBetterMember = errors.New("watchstream: the stream cannot connect, and another member may do better")

// Status implements [route.Stream].
func (s *stream) Status() route.Status {
	st := route.Status{RequiresLeader: requiresLeader(s.ctx)}
	s.locked(func() { s.inEngine.Report(&st) })
	return st
}

// Advise implements [route.Stream].
func (s *stream) Advise(a route.Advice) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	if s.ctx.Err() != nil {
		return
	}
	a.Move = a.Move && a.Attempt == s.opening.Attempt // advice on an earlier attempt is out of date
	s.reportTrouble(a)
	switch {
	case !a.Move:
	case !s.connected && s.endAttempt != nil:
		s.endAttempt(errBetterMember)
	case a.Trouble != nil && !s.moved: // a move without trouble only evens out load, and is not reported
		s.moved = true
		s.noteReconnect(a.Trouble)
	}
	s.inEngine.Advise(a)
}

func (s *stream) reportTrouble(a route.Advice) {
	switch {
	case a.Trouble != nil && !s.stalled && a.Move:
		s.report(report.Stalled, a.Trouble)
	case a.Trouble != nil && !s.stalled:
		s.report(report.Stalled, fmt.Errorf("%w, and no endpoint is better", a.Trouble))
	case a.Trouble == nil && s.stalled && s.connected:
		s.moved = false
		s.report(report.Connected, nil)
	}
	s.setStalled(a.Trouble != nil)
}

// RolledBack implements [route.Stream].
func (s *stream) RolledBack(was wire.History, err error) {
	s.locked(func() { s.inEngine.RolledBack(was, err) })
}

// Readable implements [route.Stream].
func (s *stream) Readable() (key string, token metadata.MD) {
	s.locked(func() { key = s.inEngine.ReadableKey() })
	md, _ := metadata.FromOutgoingContext(s.ctx)
	maps.DeleteFunc(md, func(name string, _ []string) bool {
		return name != rpctypes.TokenFieldNameGRPC && name != rpctypes.TokenFieldNameSwagger
	})
	return key, md
}

// Unreadable implements [route.Stream].
func (s *stream) Unreadable() { s.locked(s.inEngine.DoubtReadableKey) }
