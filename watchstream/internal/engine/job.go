package engine

import "github.com/watchstream/etcdwatch/watchstream/internal/collection"

// A job is work that grows with the number of watches: telling a feed's news to its subscribers, or a
// pass over a stream's sources. It is done in small steps. Each step is atomic, and anything may
// happen between two of them. No step runs in the middle of another, or of a call's own changes.
type job interface {
	// step does a little of the job, and reports whether any is left.
	step(*Engine) (more bool)
}

type queuedJob struct {
	job
	engine *Engine
}

// Jobs holds the unfinished jobs of all engines that share a [Config].
type Jobs struct {
	// Slice is the most steps that one call takes.
	Slice int
	// Wake says that there is something for [Jobs.Work] to do. It must not block.
	Wake func()

	// A call first runs the jobs that it has made itself. So an event for one watch does not wait
	// behind an event for a million.
	new, waiting collection.FIFO[queuedJob]
	// emptyOutbox is the last that was used, which saves most events an allocation.
	emptyOutbox *outbox
}

func (e *Engine) schedule(j job) { e.config.Jobs.new.Push(queuedJob{j, e}) }

// Work does a slice of the waiting jobs, which take turns, and reports whether any is left.
func (js *Jobs) Work() (more bool) {
	for steps := js.Slice; steps > 0 && js.waiting.Len() > 0; {
		js.new.Push(js.waiting.Pop())
		steps = js.run(steps)
	}
	return js.waiting.Len() > 0
}

func (js *Jobs) runNew() {
	js.run(js.Slice)
	if js.waiting.Len() > 0 {
		js.Wake()
	}
}

// run takes up to that many steps of the new jobs, and of those that they make. The unfinished ones
// then wait. It returns how many steps it did not use.
func (js *Jobs) run(steps int) int {
	for js.new.Len() > 0 {
		j, more := js.new.Pop(), true
		if steps > 0 {
			for ; more && steps > 0; steps-- {
				more = j.step(j.engine)
			}
			j.engine.tidy()
		}
		if more {
			js.waiting.Push(j)
		}
	}
	return steps
}

// pass is the job of visiting each source that a stream had sent when the pass began, and still has.
type pass struct {
	stream *Stream
	walk   *collection.Walk[source, *source]
	visit  func(*source)
	finish func() // may be nil
}

func (s *Stream) forEachSource(visit func(*source), finish func()) {
	s.unfinished++
	s.engine.schedule(&pass{stream: s, walk: s.sent.Walk(), visit: visit, finish: finish})
}

func (p *pass) step(*Engine) (more bool) {
	if src := p.walk.Next(); src != nil {
		p.visit(src)
		return true
	}
	p.stream.unfinished--
	if p.finish != nil {
		p.finish()
	}
	return false
}

// eviction is the job of taking the unsent sources off a stream that is not to send them.
type eviction struct{ stream *Stream }

func (s *Stream) evictUnsent() {
	s.unfinished++
	s.engine.schedule(eviction{s})
}

func (ev eviction) step(*Engine) (more bool) {
	s := ev.stream
	if src := s.queue.NextCreate(); src != nil {
		s.giveUp(src)
		return true
	}
	s.unfinished--
	return false
}

// Busy reports whether a job is under way that the stream's next response must not overtake. The
// driver then calls [Jobs.Work] until it is done. That is a wait for the CPU, never for a consumer.
func (s *Stream) Busy() bool { return s.unfinished > 0 }
