package engine

import (
	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// news is something that all subscribers of a feed are to be told.
type news struct {
	kind newsKind
	// reaches is the feed's cursor when the news was posted.
	reaches int64
	// delays, if not nil, is a stream that takes no response until the news has been told.
	delays *Stream

	// Which of the rest is set depends on the kind.
	header  wire.Header
	batch   *batch.Batch
	round   uint64
	ending  *Ending
	upTo    int64
	adopted *feed
}

type newsKind uint8

const (
	opened     newsKind = iota // the server has permitted the feed at header
	events                     // batch has the feed's next events
	answer                     // header answers the calls of RequestProgress up to round
	notice                     // header is progress that is passed on as the server gave it, with round
	checkpoint                 // a refresh has finished. Of header, all but the revision is used.
	ended                      // ending ends the subscribers whose position is at or below upTo
	adoption                   // the subscribers of adopted are to join the feed
)

func (e *Engine) tell(sub *Subscriber, n *news) {
	switch n.kind {
	case opened:
		e.tellOpened(sub, n.header)
	case events:
		e.tellEvents(sub, n.batch)
	case answer:
		e.tellAnswer(sub, n.header, n.round)
	case notice:
		e.tellNotice(sub, n)
	case checkpoint:
		e.tellCheckpoint(sub, n.header)
	case ended:
		e.tellEnded(sub, *n.ending, n.upTo)
	default: // an adoption is told to nobody
	}
}

func (e *Engine) tellOpened(sub *Subscriber, h wire.Header) {
	sub.opened = true
	if sub.cursor == now && h.Revision > 0 {
		sub.cursor = h.Revision
	}
	sub.sink.Open(h)
	if e.owes(sub) {
		e.askAgain()
	}
}

func (e *Engine) tellEvents(sub *Subscriber, b *batch.Batch) {
	at := sub.position()
	if at >= b.Header.Revision {
		return
	}
	from := batch.FirstAfter(b.Events, at)
	to := from + sub.sink.Deliver(b, from)
	e.config.Counters.Delivered += uint64(to - from)
	if to > from {
		sub.cursor = b.Events[to-1].Kv.ModRevision
	}
	if to < len(b.Events) {
		e.pause(sub, b)
	}
}

// tellAnswer gives sub a progress notice, if it is owed one that the round is recent enough for.
func (e *Engine) tellAnswer(sub *Subscriber, h wire.Header, round uint64) {
	if !e.owes(sub) {
		return
	}
	if !sub.owed {
		sub.owed, sub.progressCall = true, e.audienceOf(sub).lastCall
	}
	// Its feed's other source may have brought it further, and progress never goes back.
	at := max(h.Revision, sub.position())
	switch {
	case sub.progressCall > round:
	case at > max(h.Revision, e.timeline.Revision): // it starts at a revision that is still to come
	case at < e.untrustedProgress:
		e.askAgain()
	case sub.sink.Progress(h.At(at), round):
		sub.cursor, sub.owed, sub.progressCall = at, false, round
	}
}

func (e *Engine) tellNotice(sub *Subscriber, n *news) {
	if at := max(sub.position(), n.reaches); at <= n.header.Revision && !e.audienceOf(sub).TrustedOnly {
		sub.cursor = at
		sub.sink.Progress(n.header, n.round)
	}
}

// tellCheckpoint gives sub a progress notice that the engine makes itself, from its position.
func (e *Engine) tellCheckpoint(sub *Subscriber, h wire.Header) {
	at := sub.position()
	if at > 0 && at <= h.Revision && at >= e.untrustedProgress {
		sub.cursor = at
		sub.sink.Checkpoint(h.At(at))
	}
}

func (e *Engine) tellEnded(sub *Subscriber, why Ending, upTo int64) {
	f := sub.feed
	if at := sub.position(); at > upTo {
		f.outbox.lowest = min(f.outbox.lowest, at)
		return
	}
	why.Spec = &f.spec
	e.move(sub, nil)
	e.count(-1)
	sub.sink.End(why)
}
