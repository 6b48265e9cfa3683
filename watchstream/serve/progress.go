package serve

import (
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// One response answers a progress request for all watches of a stream, and clients resume from its
// revision. So it must follow every event up to that revision, and no event above it. The engine
// answers for each watch, and those may be on different streams to etcd. The session therefore asks
// until all of them give the same revision, which they usually do at once.

const (
	firstRepeat, slowestRepeat = 100 * time.Millisecond, time.Second
	// questionTime is when the requests are dropped, as etcd drops those that find a watch catching up.
	questionTime = 30 * time.Second
)

type progress struct {
	// live counts the watches that an answer speaks for.
	live int
	// told is the highest revision that the client has been given for any watch.
	told int64

	// serving is how many requests the present question is for. waiting is how many came after it was asked.
	question         uint64
	serving, waiting int
	// header is the highest answer to the question, and agreed how many watches have given it.
	// tally numbers these counts.
	header wire.Header
	agreed int
	tally  uint64

	// timer is set whenever there are requests. paced says that it waits for a turn from the pacer.
	timer   *time.Timer
	paced   bool
	began   time.Time
	backoff backoff.Backoff
}

// alarm fires when it is time for askProgress.
func (p *progress) alarm() <-chan time.Time {
	if p.timer == nil {
		return nil
	}
	return p.timer.C
}

func (p *progress) recount(h wire.Header) {
	p.header, p.agreed = h, 0
	p.tally++
}

// leave takes w out of the count, if it is in it.
func (p *progress) leave(w *watch) {
	if w.phase != live {
		return
	}
	if p.live--; p.agreed > 0 && w.counted == p.tally {
		p.agreed--
	}
}

func (c *session) requestProgress() {
	if p := &c.progress; p.live > 0 { // etcd does not answer on a stream without watches
		if p.waiting++; p.timer == nil {
			c.askProgress()
		}
	}
}

// askProgress asks the engine when the pacer allows it, and sets the timer to do so again.
func (c *session) askProgress() {
	p := &c.progress
	if p.paced = !p.paced; p.paced {
		if wait := c.server.pacer.wait(c.server.quota.allWatches.Load()); wait > 0 {
			p.timer = time.NewTimer(wait)
			return
		}
		p.paced = false
	}
	if p.serving > 0 && time.Since(p.began) >= questionTime {
		c.endQuestion()
		return
	}
	if p.serving == 0 {
		p.question++
		p.serving, p.waiting, p.began = p.waiting, 0, time.Now()
		p.backoff = backoff.Backoff{First: firstRepeat, Limit: slowestRepeat}
		p.recount(wire.Header{})
	}
	c.outlet.Ask(p.question)
	p.timer = time.NewTimer(p.backoff.Next())
}

// widenQuestion repeats the question at the pacer's next turn, as the answer must speak for a new watch too.
func (c *session) widenQuestion() {
	if p := &c.progress; p.serving > 0 && !p.paced {
		p.backoff.Reset()
		c.askProgress()
	}
}

// endQuestion goes on to the requests that have waited for the next.
func (c *session) endQuestion() {
	p := &c.progress
	p.serving, p.paced, p.timer = 0, false, nil
	if c.outlet.Ask(0); p.waiting > 0 {
		c.askProgress()
	}
}

func (c *session) answered(w *watch, question uint64, h wire.Header) error {
	p := &c.progress
	if p.serving == 0 || question != p.question || h.Revision < p.header.Revision {
		return nil
	}
	if h.Revision > p.header.Revision {
		p.recount(h)
	}
	if w.counted != p.tally {
		w.counted = p.tally
		p.agreed++
	}
	return c.finishProgress()
}

// finishProgress answers the requests, if all watches agree.
func (c *session) finishProgress() error {
	p := &c.progress
	switch {
	case p.timer == nil:
	case p.live == 0:
		p.waiting = 0
		c.endQuestion()
	case p.serving > 0 && p.agreed == p.live && p.told <= p.header.Revision:
		defer c.endQuestion()
		if c.leaving == nil {
			return c.sendAnswers()
		}
	}
	return nil
}

// sendAnswers sends one for each request, as clients count on that.
func (c *session) sendAnswers() error {
	p := &c.progress
	for range p.serving {
		if err := c.sendResponse(response(p.header, wire.NoID)); err != nil {
			return err
		}
	}
	p.told = p.header.Revision
	for t := range c.ids.All() {
		t.State.resume = p.told + 1
	}
	return nil
}

const (
	minGap = time.Millisecond
	// gapPerWatch keeps the passes that progress takes, here and in etcd, to a small part of a core.
	gapPerWatch = time.Microsecond
)

// pacer gathers the progress requests of all streams into turns. Each turn costs a pass over every
// watch that shares the asker's stream to etcd, so one client must not be able to have them back to back.
type pacer struct {
	mu   sync.Mutex
	turn time.Time // the latest, which may be still to come
}

// wait returns how long it is until the caller's turn.
func (p *pacer) wait(watches int64) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if !p.turn.After(now) {
		if p.turn = p.turn.Add(max(minGap, time.Duration(watches)*gapPerWatch)); p.turn.Before(now) {
			p.turn = now
		}
	}
	return p.turn.Sub(now)
}
