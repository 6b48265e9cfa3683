package scenario

import (
	"context"
	"net"
	"sync"

	"github.com/watchstream/etcdwatch/embedtest"
)

// A dialer can drop a client's own connections, and so needs nothing of the cluster.
type dialer struct {
	mu   sync.Mutex
	open []net.Conn
	// held is closed when new connections may go on. It is nil before the first drop.
	held chan struct{}
}

func (d *dialer) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := embedtest.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	if held := d.add(conn); held != nil {
		<-held
	}
	return conn, nil
}

// add takes charge of conn, and returns what it must wait for.
func (d *dialer) add(conn net.Conn) (held <-chan struct{}) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.open = append(d.open, conn)
	return d.held
}

func (d *dialer) drop() { d.dropAndHold()() }

// dropAndHold closes all connections, and makes new ones wait until release is called.
func (d *dialer) dropAndHold() (release func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, conn := range d.open {
		_ = conn.Close() // the client may have closed it first
	}
	held := make(chan struct{})
	d.open, d.held = nil, held
	return func() { close(held) }
}
