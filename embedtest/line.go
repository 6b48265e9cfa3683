package embedtest

import (
	"context"
	"io"
	"sync"
	"time"
)

const (
	// A line without delay holds about one read, so that its sender soon feels
	// a slow receiver. One with delay holds all that is in flight, up to a bound.
	minLineBytes = 64 << 10
	maxLineBytes = 16 << 20

	// rateSlice is how much time's worth of bytes a throttled line sends at once.
	rateSlice = 10 * time.Millisecond
)

// A setting is a value whose changes can be waited for.
type setting[T any] struct {
	mu      sync.Mutex
	value   T
	changed chan struct{}
}

// get returns the value and a channel that closes at its next change.
func (s *setting[T]) get() (T, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	return s.value, s.changed
}

func (s *setting[T]) update(edit func(*T)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit(&s.value)
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// A shape says how a line treats its bytes. It applies to those already on it.
type shape struct {
	delay time.Duration
	rate  int // bytes per second; zero for no limit
	held  bool
}

func (s shape) capacity() int {
	switch {
	case s.held || s.delay <= 0:
		return minLineBytes
	case s.rate > 0:
		return minLineBytes + int(min(float64(s.rate)*s.delay.Seconds(), maxLineBytes))
	default:
		return maxLineBytes
	}
}

// A line carries bytes one way and in order, from one goroutine that calls put
// to one that calls deliver. Each chunk is timed from its own arrival, so
// delays overlap as they do on a wire.
type line struct {
	shape func() (shape, <-chan struct{})

	filled, drained chan struct{} // one-slot wake-ups

	mu     sync.Mutex
	chunks []chunk
	bytes  int
}

type chunk struct {
	data []byte // empty at the end of the line
	sent time.Time
}

func newLine(shape func() (shape, <-chan struct{})) *line {
	return &line{shape: shape, filled: make(chan struct{}, 1), drained: make(chan struct{}, 1)}
}

// put takes over data, then waits until the line has room for more. Empty data
// ends the line.
func (l *line) put(ctx context.Context, data []byte) error {
	l.mu.Lock()
	l.chunks = append(l.chunks, chunk{data, time.Now()})
	l.bytes += len(data)
	l.mu.Unlock()
	wake(l.filled)

	for {
		s, changed := l.shape()
		if l.size() < s.capacity() {
			return nil
		}
		select {
		case <-l.drained:
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// deliver writes chunks to w as they fall due, until the line ends. Only a rate
// limit splits a chunk.
func (l *line) deliver(ctx context.Context, w io.Writer) error {
	var free time.Time // when the rate limit has been paid for all that was written
	for {
		c, err := l.take(ctx)
		if err != nil {
			return err
		}
		for data := c.data; ; {
			s, err := l.await(ctx, c.sent, free)
			if err != nil || len(data) == 0 {
				return err
			}
			n := len(data)
			if s.rate > 0 {
				n = min(n, max(1, s.rate/int(time.Second/rateSlice)))
				// One slice of credit makes up for timers that fire late.
				free = later(free, time.Now().Add(-rateSlice)).Add(time.Duration(n) * time.Second / time.Duration(s.rate))
			}
			if _, err := w.Write(data[:n]); err != nil {
				return err
			}
			if data = data[n:]; len(data) == 0 {
				break
			}
		}
	}
}

func (l *line) take(ctx context.Context) (chunk, error) {
	for {
		if c, ok := l.pop(); ok {
			wake(l.drained)
			return c, nil
		}
		select {
		case <-l.filled:
		case <-ctx.Done():
			return chunk{}, ctx.Err()
		}
	}
}

// await waits until bytes sent at the given time may leave the line.
func (l *line) await(ctx context.Context, sent, free time.Time) (shape, error) {
	for ctx.Err() == nil {
		s, changed := l.shape()
		var ring <-chan time.Time
		if !s.held {
			due := sent.Add(s.delay)
			if s.rate > 0 {
				due = later(due, free)
			}
			wait := time.Until(due)
			if wait <= 0 {
				return s, nil
			}
			ring = time.After(wait)
		}
		select {
		case <-ring:
		case <-changed:
		case <-ctx.Done():
		}
	}
	return shape{}, ctx.Err()
}

func (l *line) pop() (chunk, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.chunks) == 0 {
		return chunk{}, false
	}
	c := l.chunks[0]
	l.chunks[0] = chunk{}
	l.chunks = l.chunks[1:]
	l.bytes -= len(c.data)
	return c, true
}

func (l *line) size() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.bytes
}

func wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
