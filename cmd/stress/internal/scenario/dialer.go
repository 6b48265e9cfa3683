package scenario

import (
	"context"
	"net"
	"sync"
)

// A dialer can drop a client's own connections, and so needs nothing of the cluster.
type dialer struct {
	mu   sync.Mutex
	open []net.Conn
}

func (d *dialer) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.open = append(d.open, conn)
	return conn, nil
}

func (d *dialer) drop() { d.dropAndHold()() }

// dropAndHold closes all connections, and makes new ones wait until release is called.
func (d *dialer) dropAndHold() (release func()) {
	d.mu.Lock()
	for _, conn := range d.open {
		_ = conn.Close() // the client may have closed it first
	}
	d.open = nil
	return d.mu.Unlock
}
