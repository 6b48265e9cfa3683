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
	// Future is one that starts at a revision which the server has yet to reach.
	Future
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
	// Addr is that of the member that serves it, and StandbyAddr that of a second one. Each is "" if
	// there is none or it is not known.
	Addr, StandbyAddr string
}

// Status describes sub. It takes constant time and changes nothing.
func (sub *Subscriber) Status() Status {
	if sub.feed == nil {
		return Status{Stage: Ended, Revision: max(0, sub.cursor)}
	}
	st := Status{Spec: sub.feed.spec, Stage: sub.stage(), Revision: max(0, sub.position())}
	best, other := sub.feed.supplier().rankedSources()
	if best != nil && best.stream.role != closed {
		st.Addr = best.stream.addr
	}
	if other != nil && other.works() && (other.stream.role == standby || best.stream.role == standby) {
		st.StandbyAddr = other.stream.addr
	}
	return st
}

func (sub *Subscriber) stage() Stage {
	f := sub.feed.supplier()
	switch best, _ := f.rankedSources(); {
	case f.state == paused:
		return Paused
	case best != nil && best.stream.stalled:
		return Stalled
	case !sub.opened:
		return Opening
	case best == nil: // it is merging or ending, which takes a moment
		return Live
	case !best.works() && (f.placement != refill || !best.stream.connected):
		return Resuming
	case best.stream.head > 0 && sub.position() > max(best.stream.head, best.stream.engine.timeline.Revision):
		return Future
	// On other servers the cursor of a quiet source never moves, so it would seem to catch up for ever.
	case !best.synced && best.stream.server.TrustedProgress:
		return CatchingUp
	default:
		return Live
	}
}

// rankedSources returns the sources of f, the one that serves it best first. Either may be nil.
func (f *feed) rankedSources() (best, other *source) {
	rank := func(src *source) int {
		switch {
		case src == nil:
			return 0
		case !src.works():
			return 1
		case src.stream.stalled:
			return 2
		case !src.synced:
			return 3
		case src.stream.role == standby:
			return 4
		default:
			return 5
		}
	}
	best, other = f.sources[0], f.sources[1]
	if rank(best) < rank(other) {
		return other, best
	}
	return best, other
}

// Summary describes a stream to people.
type Summary struct {
	// Role is "live", "catch-up", "standby" or "retired".
	Role string
	// Addr is that of its member, or "" if that is not known.
	Addr string
	// Watches counts subscribers, and Watchers the sources that the server has. Revision is the highest
	// that the server has shown.
	Watches, Watchers  int
	Revision           int64
	Connected, Stalled bool
}

var roleNames = [...]string{live: "live", catchUp: "catch-up", standby: "standby", kept: "retired", leaving: "retired"}

// AppendSummaries appends one for each of the engine's streams.
func (e *Engine) AppendSummaries(to []Summary) []Summary {
	for _, s := range e.streams {
		to = append(to, Summary{
			Role: roleNames[s.role], Addr: s.addr, Watches: s.watches, Watchers: s.watchers, Revision: s.head,
			Connected: s.connected, Stalled: s.stalled,
		})
	}
	return to
}
