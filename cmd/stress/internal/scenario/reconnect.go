package scenario

import (
	"context"
	"net"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
)

func reconnect(r *rig) error {
	var connections dialer
	if err := r.connect(nil, grpc.WithContextDialer(connections.dial)); err != nil {
		return err
	}
	// Programs often write a key and then watch it. That write is not the watch's to
	// deliver, not even after a reconnect.
	quiet := r.key("quiet")
	if _, err := r.put(quiet, ""); err != nil {
		return err
	}
	if err := r.call(neverOpened(1), func() { r.follow(r.life, quiet, nil) }); err != nil {
		return err
	}
	if err := r.startProbes(); err != nil {
		return err
	}
	p := r.Parameters
	r.kept = p.Watches + 1
	var delivered atomic.Int64
	if err := r.open(p.Watches, func(i int) { r.follow(r.life, r.loadKey(i), &delivered) }); err != nil {
		return err
	}

	r.record.measure()
	for drop := 1; drop <= p.Drops; drop++ {
		if err := r.hold("holding", calm); err != nil {
			return err
		}
		r.record.mark("drop")
		connections.drop()
		for i := 0; i < p.Keys && r.ctx.Err() == nil; i++ {
			if err := r.putStamp(r.loadKey(i), r.record.now()); err != nil {
				return err
			}
		}
		if err := r.await("resuming", func() int { return drop*p.Watches - int(delivered.Load()) }, neverCame); err != nil {
			return err
		}
	}
	return r.hold("watching the aftermath", calm)
}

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

func (d *dialer) drop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, conn := range d.open {
		_ = conn.Close() // the client may have closed it first
	}
	d.open = nil
}
