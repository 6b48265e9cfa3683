package delivery

import (
	"iter"
	"time"
)

// count adds n to what is unread, or takes it off if sign is -1. o.mu must be held.
func (o *Outlet[T]) count(n Notice[T], sign int) {
	if n.Kind == Answer {
		o.answers += sign
		n.Tap.answers += int32(sign)
	}
	if n.Kind != Events {
		return
	}
	if o.events == 0 {
		o.oldest = n
	}
	events := sign * (len(n.Batch.Events) - n.From)
	n.Tap.unread.Events += events
	n.Tap.unread.Bytes += int64(sign) * n.Batch.Size()
	if o.events += events; o.events == 0 {
		o.oldest = Notice[T]{}
	}
}

// age must be called with o.mu.
func (o *Outlet[T]) age(now time.Duration) time.Duration {
	if o.events == 0 {
		return 0
	}
	return max(1, now-time.Duration(o.oldest.Batch.HeldSince.Load()))
}

// unreadOf gives t the age of the outlet's oldest event, as all its events wait behind that.
func (o *Outlet[T]) unreadOf(t *Tap[T], now time.Duration) Unread {
	o.mu.Lock()
	defer o.mu.Unlock()
	u := t.unread
	if u.Events > 0 {
		u.Age = o.age(now)
	}
	return u
}

func (o *Outlet[T]) statuses(now func() time.Duration) iter.Seq[Status] {
	return func(yield func(Status) bool) {
		for t := range o.taps.All() {
			if !yield(Status{t.subscriber.Status(), o.unreadOf(t, now())}) {
				return
			}
		}
	}
}

func (o *Outlet[T]) measure(now time.Duration) Unread {
	o.mu.Lock()
	defer o.mu.Unlock()
	return Unread{Events: o.events, Bytes: o.account.bytes, Age: o.age(now)}
}

func (o *Outlet[T]) overdue(u Unread, others int) {
	h := o.source.Hub
	h.Lock()
	defer h.Unlock()
	o.mu.Lock()
	defer o.mu.Unlock()
	if t := o.oldest.Tap; t != nil {
		h.reporter.Unread(t.subscriber.Key(), u.Age, u.Events, others)
	}
}
