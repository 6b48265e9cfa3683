package engine

import "github.com/watchstream/etcdwatch/watchstream/internal/wire"

// Stage is where a subscriber is in its life.
type Stage uint8

const (
	// Opening is a subscriber that the server has yet to accept.
	Opening Stage = iota
	// Live is one that gets its events as they happen.
	Live
	// CatchingUp is one that is being sent events from the past.
	CatchingUp
	// Paused is one whose sink has refused a batch.
	Paused
	// Resuming is one that was live, and waits for the server to accept it again.
	Resuming
	// Stalled is one whose stream does not work.
	Stalled
	// Ended is one that has failed or was cancelled.
	Ended
)

// Status describes a subscriber to people.
type Status struct {
	// Spec is zero once the subscriber has ended.
	Spec  wire.Spec
	Stage Stage
	// Revision is the one up to which its sink has been given every event, or 0 if that is not known.
	Revision int64
	// Addr is that of the member that serves it, or "" if there is none or it is not known.
	Addr string
}

// Link is what the driver knows of a stream's connection. The engine only repeats it in a [Status].
type Link struct {
	Addr    string
	Stalled bool
}

// Status describes sub. It takes constant time and changes nothing.
func (sub *Subscriber) Status() Status {
	if sub.feed == nil {
		return Status{Stage: Ended, Revision: max(0, sub.cursor)}
	}
	st := Status{Spec: sub.feed.spec, Stage: Live, Revision: max(0, sub.position())}
	f := sub.feed.carrier()
	s := f.stream
	if s == nil { // only a parked feed has none
		st.Stage = Paused
		return st
	}
	st.Addr = s.Link.Addr
	switch {
	case s.Link.Stalled:
		st.Stage = Stalled
	case !sub.opened:
		st.Stage = Opening
	case f.state != live && (f.origin < refill || s.conn.dialect == wire.Unknown):
		st.Stage = Resuming
	// On other servers the cursor of a quiet feed never moves, so it would seem to catch up for ever.
	case f.cursor < f.createdAt && s.conn.dialect == wire.Etcd:
		st.Stage = CatchingUp
	}
	return st
}

// Summary describes a stream to people.
type Summary struct {
	// Role is "live", "catch-up" or "retired".
	Role string
	// Watches counts subscribers, Feeds the watches on the server, and Revision is the highest
	// that the present connection has shown.
	Watches, Feeds int
	Revision       int64
	Link
	// Connected is set once the server has answered on the present connection.
	Connected bool
}

// AppendSummaries appends one for each of the engine's streams.
func (e *Engine) AppendSummaries(to []Summary) []Summary {
	for _, s := range e.streams {
		role := "retired"
		switch s {
		case e.live:
			role = "live"
		case e.catchUp:
			role = "catch-up"
		}
		to = append(to, Summary{
			Role: role, Watches: s.watches, Feeds: s.conn.feeds, Revision: s.conn.head,
			Link: s.Link, Connected: s.conn.dialect != wire.Unknown,
		})
	}
	return to
}
