package memnet

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// window is how many unread bytes make a writer wait.
const window = 1 << 20

// conn is one end of a connection.
type conn struct {
	in, out       *pipe
	local, remote net.Addr
}

func (c *conn) LocalAddr() net.Addr  { return c.local }
func (c *conn) RemoteAddr() net.Addr { return c.remote }

func (c *conn) Read(b []byte) (int, error) {
	n, err := c.in.read(b)
	return n, c.failed("read", err)
}

func (c *conn) Write(b []byte) (int, error) {
	if err := c.out.write(b); err != nil {
		return 0, c.failed("write", err)
	}
	return len(b), nil
}

func (c *conn) failed(op string, err error) error {
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return &net.OpError{Op: op, Net: "tcp", Source: c.local, Addr: c.remote, Err: err}
}

// CloseWrite has the other end read io.EOF after what has been written.
func (c *conn) CloseWrite() error {
	c.out.change(func(p *pipe) { p.writeClosed = true })
	return nil
}

func (c *conn) Close() error {
	c.in.change(func(p *pipe) { p.readClosed, p.chunks = true, nil })
	return c.CloseWrite()
}

func (c *conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.in.change(func(p *pipe) { p.readDeadline = t })
	return nil
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.out.change(func(p *pipe) { p.writeDeadline = t })
	return nil
}

// pipe is one direction of a connection.
type pipe struct {
	mu                          sync.Mutex
	chunks                      []chunk
	unread                      int // the bytes in chunks
	readClosed, writeClosed     bool
	readDeadline, writeDeadline time.Time
	// changed is closed at the next change. It is nil while nobody waits.
	changed chan struct{}
}

type chunk struct {
	data    []byte
	arrives time.Time
}

func (p *pipe) change(edit func(*pipe)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	edit(p)
	p.wake()
}

func (p *pipe) read(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		switch {
		case p.readClosed:
			return 0, net.ErrClosed
		case passed(p.readDeadline):
			return 0, os.ErrDeadlineExceeded
		case len(p.chunks) == 0 && p.writeClosed:
			return 0, io.EOF
		case len(p.chunks) == 0:
			p.wait(p.readDeadline)
		case !passed(p.chunks[0].arrives):
			p.wait(p.chunks[0].arrives)
		default:
			return p.take(b), nil
		}
	}
}

// take moves the bytes that have arrived to b.
func (p *pipe) take(b []byte) (n int) {
	for n < len(b) && len(p.chunks) > 0 && passed(p.chunks[0].arrives) {
		first := &p.chunks[0]
		copied := copy(b[n:], first.data)
		n += copied
		if first.data = first.data[copied:]; len(first.data) == 0 {
			*first, p.chunks = chunk{}, p.chunks[1:]
		}
	}
	p.unread -= n
	p.wake()
	return n
}

func (p *pipe) write(b []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		switch {
		case p.writeClosed:
			return net.ErrClosed
		case p.readClosed:
			return syscall.EPIPE
		case passed(p.writeDeadline):
			return os.ErrDeadlineExceeded
		case len(b) == 0:
			return nil
		case p.unread >= window:
			p.wait(p.writeDeadline)
		default:
			p.chunks = append(p.chunks, chunk{bytes.Clone(b), time.Now().Add(latency)})
			p.unread += len(b)
			p.wake()
			return nil
		}
	}
}

func passed(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

// wait releases the mutex until the pipe changes or the limit comes. A zero limit never does.
func (p *pipe) wait(limit time.Time) {
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	changed := p.changed
	p.mu.Unlock()
	defer p.mu.Lock()
	if limit.IsZero() {
		<-changed
		return
	}
	timer := time.NewTimer(time.Until(limit))
	defer timer.Stop()
	select {
	case <-changed:
	case <-timer.C:
	}
}

func (p *pipe) wake() {
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}
