package members

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Router makes a [route.Router] of a [Client].
type Router struct{ *Client }

// Join implements [route.Router].
func (r Router) Join(s route.Stream) route.Seat {
	t := &tenant{stream: s}
	t.Seat = r.Client.Join(t)
	return t
}

type tenant struct {
	*Seat
	stream route.Stream

	mu     sync.Mutex
	status health.Status
}

func (t *tenant) Turn(time.Duration) time.Duration { return 0 }

func (t *tenant) Open(ctx context.Context, o route.Opening) (route.Link, error) {
	home := t.Home()
	t.mu.Lock()
	t.status = health.Status{Session: uint64(o.Attempt), Member: home}
	t.mu.Unlock()
	link, err := t.Seat.Open(ctx, home, o.FreshToken)
	if err == nil {
		t.mu.Lock()
		t.status.Member, t.status.Open = link.Member, true
		t.mu.Unlock()
	}
	return route.Link{Watch_WatchClient: link.Watch_WatchClient, Addr: link.Addr}, err
}

func (t *tenant) Status() health.Status {
	s := t.stream.Status()
	t.mu.Lock()
	defer t.mu.Unlock()
	st := t.status
	st.Head, st.Answers, st.Events, st.Waiting, st.RequiresLeader = s.Head, s.Answers, s.Events, s.Waiting, s.RequiresLeader
	st.History = health.History{ClusterID: s.History.ClusterID, Revision: s.History.Revision}
	switch {
	case s.Server.TrustedProgress:
		st.Dialect = wire.Etcd
	case s.Server.OrderedCreates:
		st.Dialect = wire.OldEtcd
	case s.Connected:
		st.Dialect = wire.Foreign
	}
	return st
}

func (t *tenant) Obey(o health.Order) {
	a := route.Advice{Attempt: int(o.Session), Move: o.Action != health.Report}
	if o.Symptom != health.None {
		a.Trouble = errors.New("watchstream: the stream " + o.Symptom.String())
	}
	switch o.Action {
	case health.End:
		t.stream.RolledBack(wire.History{ClusterID: o.History.ClusterID, Revision: o.History.Revision}, o.Err)
	case health.Report, health.Move, health.HandOver:
		t.stream.Advise(a)
	default:
	}
}

func (t *tenant) Readable() (string, metadata.MD) { return t.stream.Readable() }

func (t *tenant) Unreadable() { t.stream.Unreadable() }
