package keyed

import (
	"errors"
	"fmt"
	"runtime/debug"
)

// A PanicError reports that a handler panicked or called [runtime.Goexit].
type PanicError struct {
	// Value is what the handler passed to panic.
	Value any
	// Stack is the handler's stack trace at that moment.
	Stack []byte
}

// Error describes the panic, without the stack.
func (e *PanicError) Error() string { return fmt.Sprintf("keyed: handler panicked: %v", e.Value) }

// Unwrap returns Value if it is an error.
func (e *PanicError) Unwrap() error {
	err, _ := e.Value.(error)
	return err
}

var errGoexit = errors.New("runtime.Goexit was called")

// work handles events until no lane is ready. It first ends l's turn, if any.
func (d *Dispatcher[E]) work(l *lane[E]) {
	defer func() {
		if l != nil { // Goexit cannot be recovered from, so a new goroutine takes over.
			go d.work(l)
		}
	}()
	for l = d.nextTurn(l); l != nil; l = d.nextTurn(l) {
		d.handle(l)
	}
}

// nextTurn ends the turn of done, if any, and starts the next. If no lane is ready,
// it returns nil and the worker must exit. All of that happens under one hold of
// the lock, so a new event is either found here or starts a worker of its own.
func (d *Dispatcher[E]) nextTurn(done *lane[E]) *lane[E] {
	d.mu.Lock()
	defer d.mu.Unlock()
	if done != nil {
		d.endTurn(done)
	}
	var l *lane[E]
	if d.ready.Len() > 0 {
		l = d.ready.Pop()
		d.startTurn(l)
	} else {
		d.workers--
	}
	d.acceptBlocked()
	d.finishIfDrained()
	return l
}

func (d *Dispatcher[E]) startTurn(l *lane[E]) {
	if l.phase == retryDue {
		d.stats.Retrying--
		d.stats.Retries++
	} else {
		if l.pending.Len() > l.backlog {
			d.pending--
		} else {
			l.backlog--
			d.backlog--
		}
		l.current = l.pending.Pop()
	}
	l.phase, l.queued = running, false
	d.stats.Running++
}

func (d *Dispatcher[E]) endTurn(l *lane[E]) {
	d.stats.Running--
	if l.err == nil {
		d.stats.Handled++
		l.failure = nil
	} else {
		d.stats.Failures++
	}
	if l.again && !closed(d.finished) {
		d.backOff(l)
	} else {
		l.dropCurrent()
	}
	l.err, l.again = nil, false
	d.enqueue(l)
	d.offerDue(l)
	d.forgetIfEmpty(l)
}

// handle makes one attempt at the lane's current event.
func (d *Dispatcher[E]) handle(l *lane[E]) {
	returned := false
	defer func() {
		if !returned {
			value := recover()
			if value == nil {
				value = errGoexit
			}
			l.err = &PanicError{Value: value, Stack: debug.Stack()}
		}
		if l.err != nil {
			d.cfg.OnError(l.key, l.current, d.judge(l))
		}
	}()
	l.err = d.cfg.Handle(d.handlerCtx, l.key, l.current)
	returned = true
}
