package delivery

import (
	"iter"
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

const (
	// overdueAfter is how long a response may go unread before that is logged.
	overdueAfter = 30 * time.Second
	// patrolPeriod is the time between two searches for such responses. Each logs one line at most.
	patrolPeriod = 5 * time.Second
)

// Unread is what a watch's consumer has yet to take, in its channel and behind it.
type Unread struct {
	Events int
	// Bytes counts in full what is shared with other watches.
	Bytes int64
	// Age is how long the oldest response has waited. It is above zero if there is any.
	Age time.Duration
}

// register lists the backlogs of one Watcher, so that a search for unread responses need not
// look at the watches that have none. It is safe for concurrent use.
//
// While there is a backlog, a timer has the register patrolled. That needs no goroutine in between.
type register struct {
	epoch time.Time

	// mu is taken after a backlog's.
	mu       sync.Mutex
	backlogs collection.WalkList[entry, *entry]
	timer    *time.Timer // nil unless a patrol is scheduled or running
	closed   bool
	patrols  sync.WaitGroup
}

// holder is a backlog or an outlet.
type holder interface {
	measure(now time.Duration) Unread
	// overdue reports that the holder has gone unread for long, and so have that many others.
	overdue(u Unread, others int)
}

// entry is a holder's place on the register.
type entry struct {
	collection.Links[entry] // guarded by the register's mutex
	holder
	// reported is set once it has been found overdue. Only a patrol uses it.
	reported bool
}

// now returns the time on the clock that batches are stamped by. It is never zero.
func (r *register) now() time.Duration { return time.Since(r.epoch) + 1 }

func (r *register) add(b *entry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.backlogs.Push(b)
	r.schedule()
}

func (r *register) remove(b *entry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.backlogs.Remove(b)
}

// schedule sets the timer if it is needed and not set. r.mu must be held.
func (r *register) schedule() {
	if r.timer == nil && !r.closed && !r.backlogs.Empty() {
		r.patrols.Add(1)
		r.timer = time.AfterFunc(patrolPeriod, func() {
			defer r.patrols.Done()
			r.patrol()
			r.mu.Lock()
			defer r.mu.Unlock()
			r.timer = nil
			r.schedule()
		})
	}
}

// close stops the patrols, and waits for one that is running.
func (r *register) close() {
	r.mu.Lock()
	if r.closed = true; r.timer != nil && r.timer.Stop() {
		r.patrols.Done()
	}
	r.mu.Unlock()
	r.patrols.Wait()
}

// all yields each backlog, with no lock held.
func (r *register) all() iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		for b := range r.backlogs.All() {
			r.mu.Unlock()
			more := yield(b)
			r.mu.Lock()
			if !more {
				return
			}
		}
	}
}

// oldest returns the age of the oldest unread response, or 0 if there is none.
func (r *register) oldest() (age time.Duration) {
	now := r.now()
	for b := range r.all() {
		age = max(age, b.measure(now).Age)
	}
	return age
}

// patrol finds the backlogs that have become overdue since the last patrol. It has the oldest
// reported, together with the number of the others.
func (r *register) patrol() {
	var (
		oldest  holder
		worst   Unread
		overdue int
	)
	now := r.now()
	for b := range r.all() {
		u := b.measure(now)
		switch {
		// Only a consumer that has caught up starts afresh, or one that hovers
		// around the limit would be reported again and again.
		case u.Age < patrolPeriod:
			b.reported = false
		case u.Age >= overdueAfter && !b.reported:
			b.reported = true
			if overdue++; u.Age > worst.Age {
				oldest, worst = b.holder, u
			}
		}
	}
	if oldest != nil {
		oldest.overdue(worst, overdue-1)
	}
}

// unread returns what waits in the mailbox. It may be called beside any other method.
func (m *mailbox) unread(now time.Duration) Unread {
	if b := m.backlog.Load(); b != nil {
		return b.measure(now)
	}
	return Unread{}
}

func (b *backlog) overdue(u Unread, others int) { b.owner.overdue(u, others) }

// measure returns what the backlog holds.
func (b *backlog) measure(now time.Duration) Unread {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.retireIfRead()
	u, since := Unread{Events: b.events, Bytes: b.account.bytes}, b.inChannel.since
	switch {
	case since != 0 && len(b.mailbox.ch) > 0:
		u.Events += b.inChannel.events
	case b.runs.Len() > 0:
		since = time.Duration(b.runs.Front().first.HeldSince.Load())
	default:
		return Unread{}
	}
	u.Age = max(1, now-since)
	return u
}
