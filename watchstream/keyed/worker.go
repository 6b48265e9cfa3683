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
		d.handle(l.key, l.current)
	}
}

// nextTurn ends the turn of done, if any, and starts another or retires the
// worker. It is one critical section: an event that is accepted before it is
// found here, and one accepted after it finds the lane and the worker gone.
func (d *Dispatcher[E]) nextTurn(done *lane[E]) *lane[E] {
	d.mu.Lock()
	defer d.mu.Unlock()
	if done != nil {
		var none E
		done.current, done.running = none, false
		if done.pending.Len() == 0 {
			d.lanes.Delete(done.key)
		} else if done.runnable() {
			d.ready.Push(done)
		}
	}
	if d.ready.Len() == 0 {
		d.workers--
		d.finishIfDrained()
		return nil
	}
	l := d.ready.Pop()
	l.current, l.running = l.pending.Pop(), true
	d.pending--
	d.acceptBlocked()
	return l
}

func (d *Dispatcher[E]) handle(key string, event E) {
	var err error
	returned := false
	defer func() {
		if !returned {
			value := recover()
			if value == nil {
				value = errGoexit
			}
			err = &PanicError{Value: value, Stack: debug.Stack()}
		}
		if err != nil {
			d.cfg.OnError(key, event, err)
		}
	}()
	err = d.cfg.Handle(d.handlerCtx, key, event)
	returned = true
}
