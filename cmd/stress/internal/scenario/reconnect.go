package scenario

import (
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
