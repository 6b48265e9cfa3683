package delivery

import (
	"runtime"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// Responses are never copied under the mutex. There, each is only queued, as an errand on a lane. The
// goroutine that holds the mutex puts the first few errands on an express lane, and runs them itself
// when it unlocks, so a lone watch waits for no other goroutine. The rest go to the bulk lanes, one
// for each core. That way a write to a key with a million watches holds up no other key.
//
// A watch's errands stay in order because it uses one lane until all of them have been run.

const (
	maxExpress = 16
	// stride is how many errands in a row go to the same bulk lane, and how many are run without
	// yielding.
	stride = 128
	// maxBulkWeight is how many events may wait on lanes to be copied. Above it, a receiver that adds
	// more waits for the lanes. That is a wait for the CPU, never for a consumer.
	maxBulkWeight = 1 << 20
)

// errand is one call on a watch's mailbox: a put, an end or a close.
type errand struct {
	watch *watch
	batch *batch.Batch // nil unless it is a put
	from  int
	last  *lastResponse // nil unless it is an end
}

func (e errand) weight() int {
	if e.batch == nil {
		return 0
	}
	return max(1, len(e.batch.Events)-e.from)
}

func (e errand) run() {
	switch wt := e.watch; {
	case e.batch != nil:
		wt.mailbox.put(wt, e.batch, e.from)
	case e.last != nil:
		wt.mailbox.end(wt, *e.last)
	default:
		wt.mailbox.close()
	}
}

// lane is guarded by the hub's mutex.
type lane struct {
	errands collection.FIFO[errand]
	// posted and done count errands over the lane's whole life.
	posted, done uint64
	// running is set while a goroutine is responsible for emptying the lane.
	running bool
	taken   []errand // what that goroutine is running
}

// lanes is guarded by the hub's mutex.
type lanes struct {
	express *lane   // the lane of the goroutine that holds the mutex, or nil
	spare   []*lane // express lanes that are empty
	bulk    []lane
	turn    int
	// weight is the total of all queued errands. mustWait is set if the holder of the mutex has queued
	// events on a lane that another goroutine will run.
	weight   int
	mustWait bool
}

// busy reports whether wt has errands that have yet to be run.
func (wt *watch) busy() bool { return wt.lane != nil && wt.lane.done < wt.lastErrand }

func (h *Hub) send(e errand) {
	ls, wt := &h.lanes, e.watch
	switch {
	case wt.busy():
	case ls.express == nil && len(ls.spare) > 0:
		ls.express, ls.spare = ls.spare[len(ls.spare)-1], ls.spare[:len(ls.spare)-1]
		wt.lane = ls.express
	case ls.express == nil:
		ls.express = new(lane)
		fallthrough
	case ls.express.errands.Len() < maxExpress:
		wt.lane = ls.express
	default:
		ls.turn++
		wt.lane = &ls.bulk[ls.turn/stride%len(ls.bulk)]
	}
	l := wt.lane
	l.errands.Push(e)
	l.posted++
	wt.lastErrand = l.posted
	ls.weight += e.weight()
	if l == ls.express {
		return
	}
	ls.mustWait = ls.mustWait || e.batch != nil
	if !l.running {
		l.running = true
		h.goroutines.Go(func() { h.empty(l) })
	}
}

// Lock takes the mutex that guards the hub and all engines.
func (h *Hub) Lock() { h.mu.Lock() }

// Unlock lets go of the mutex, and then runs the errands that are the caller's to run.
func (h *Hub) Unlock() {
	ls := &h.lanes
	l, mustWait := ls.express, ls.mustWait
	ls.express, ls.mustWait = nil, false
	if l != nil {
		l.running = true
		h.goroutines.Add(1)
		h.runSome(l)
		if l.errands.Len() > 0 { // others have added to it meanwhile
			h.goroutines.Go(func() { h.empty(l); h.recycle(l) })
		} else {
			l.running, ls.spare = false, append(ls.spare, l)
		}
		h.goroutines.Done()
	}
	for mustWait && ls.weight > maxBulkWeight {
		h.lighter.Wait()
	}
	h.mu.Unlock()
}

// Rest lets other goroutines take the mutex. It does not yield the CPU, or the next responses would
// have to wait for every consumer that this one has woken.
func (h *Hub) Rest() {
	h.Unlock()
	h.Lock()
}

func (h *Hub) empty(l *lane) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for l.errands.Len() > 0 {
		h.runSome(l)
	}
	l.running = false
}

func (h *Hub) recycle(l *lane) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lanes.spare = append(h.lanes.spare, l)
}

// runSome runs the lane's next errands. It is called with the mutex held, and releases it meanwhile.
func (h *Hub) runSome(l *lane) {
	weight := 0
	for l.errands.Len() > 0 && len(l.taken) < stride {
		l.taken = append(l.taken, l.errands.Pop())
	}
	h.mu.Unlock()
	for _, e := range l.taken {
		e.run()
		weight += e.weight()
	}
	if len(l.taken) == stride {
		runtime.Gosched() // let the woken consumers run now, or another watch's consumer would queue behind them all
	}
	h.mu.Lock()
	l.done += uint64(len(l.taken))
	clear(l.taken)
	l.taken = l.taken[:0]
	if h.lanes.weight -= weight; h.lanes.weight <= maxBulkWeight {
		h.lighter.Broadcast()
	}
}
