package engine

import (
	"math"
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

const (
	// maxCombinedEvents is how many events that wait in an outbox are combined into one batch.
	maxCombinedEvents = 1000
	// maxQueuedNews is how much news may wait in an outbox before the stream that brings more waits too.
	maxQueuedNews = 4
)

// outbox is the news of one feed that its subscribers have yet to be told. They are told each item in
// turn, in the order of posting. That is a job, whose steps are those of [feed.step].
type outbox struct {
	queue collection.FIFO[news]
	// told is the revision up to which all subscribers have been given every event.
	told int64
	telling
}

// telling is how far the first item in an outbox has got.
type telling struct {
	begun bool
	// next is the subscriber to tell next.
	next *Subscriber
	// lowest is the lowest position of a subscriber that an ending has spared.
	lowest int64
	prefixTelling
}

// post adds n to the outbox of f.
func (e *Engine) post(f *feed, n news) {
	if f.outbox == nil {
		o := e.config.Jobs.takeOutbox()
		o.told = f.told()
		f.outbox = o
		e.schedule(f)
	}
	if n.kind == events {
		f.cursor = max(f.cursor, n.batch.Header.Revision)
	}
	n.reaches = f.cursor
	if combined := f.outbox.combine(n); combined {
		return
	}
	if n.delays != nil {
		n.delays.unfinished++
	}
	f.outbox.queue.Push(n)
}

func (js *Jobs) takeOutbox() *outbox {
	o := js.emptyOutbox
	if o == nil {
		return new(outbox)
	}
	js.emptyOutbox = nil
	return o
}

// combine adds the events of n to the last item, if that is events too and has not been begun. So a feed
// with very many subscribers gets fewer and larger batches when it is busy, and does not fall behind.
func (o *outbox) combine(n news) (combined bool) {
	if n.kind != events || o.queue.Len() < 2 {
		return false
	}
	last := o.queue.Back()
	if last.kind != events || len(last.batch.Events)+len(n.batch.Events) > maxCombinedEvents {
		return false
	}
	all := slices.Concat(last.batch.Events, n.batch.Events)
	last.batch, last.reaches = &batch.Batch{Header: n.batch.Header, Events: all, NoPrevKV: n.batch.NoPrevKV}, n.reaches
	return true
}

// step tells the oldest news of f to one subscriber, or to one part if f is a shared prefix.
func (f *feed) step(e *Engine) (more bool) {
	o := f.outbox
	if o == nil {
		return false // the feed that adopts it has done the job
	}
	if !o.begun {
		o.telling = telling{begun: true, next: f.subscribers.Front(), lowest: math.MaxInt64}
	}
	var done bool
	switch n := o.queue.Front(); {
	case n.kind == adoption:
		done = e.adoptNext(f, n.adopted)
	case f.isPrefix():
		done = e.tellNextPart(f, n)
	default:
		done = e.tellNextSubscriber(f, n)
	}
	if done {
		e.finishNews(f)
	}
	return f.outbox != nil
}

func (e *Engine) tellNextSubscriber(f *feed, n news) (done bool) {
	o := f.outbox
	if sub := o.next; sub != nil {
		o.next = f.subscribers.After(sub)
		e.tell(sub, &n)
	}
	return o.next == nil
}

// finishNews removes the item that all subscribers of f have now been told.
func (e *Engine) finishNews(f *feed) {
	o := f.outbox
	n, lowest := o.queue.Pop(), o.lowest
	o.told, o.telling = n.reaches, telling{}
	if n.delays != nil {
		n.delays.unfinished--
	}
	if o.queue.Len() > 0 {
		return
	}
	f.outbox, e.config.Jobs.emptyOutbox = nil, o
	if n.kind == ended { // which is always the last item, as the feed has no source to bring more
		f.state, f.cursor = active, lowest
		e.place(f)
	} else {
		e.removeIfUnused(f)
	}
}
