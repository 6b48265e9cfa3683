package keyed

import (
	"context"
	"errors"
	"iter"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// FromWatch submits a watch's events under their keys until the watch ends, ctx
// ends or d is stopped. It stops reading while d is full.
//
// The error is the watch's own, not wrapped, or ctx's, or ErrStopped. It is nil
// if the channel just closed. The events in rest had been read from the channel
// but were not accepted. FromWatch neither cancels the watch nor stops d.
func FromWatch(ctx context.Context, d *Dispatcher[*clientv3.Event], watch clientv3.WatchChan) (rest []*clientv3.Event, err error) {
	if watch == nil {
		return nil, errors.New("keyed: the watch channel is nil")
	}
	for {
		select {
		case resp, ok := <-watch:
			if !ok {
				return nil, ctx.Err()
			}
			for i, event := range resp.Events {
				if err := d.Submit(ctx, string(event.Kv.Key), event); err != nil {
					return resp.Events[i:], err
				}
			}
			if err := resp.Err(); err != nil {
				return nil, err
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-d.stopping:
			return nil, ErrStopped
		}
	}
}

// FromChanges is FromWatch for a sequence of events that know their keys, such
// as the Changes of an informer.
//
// Make the sequence with the same ctx, because FromChanges cannot interrupt it.
// For the same reason, it notices that d has stopped only at the next change.
func FromChanges[E interface{ Key() string }](ctx context.Context, d *Dispatcher[E], changes iter.Seq2[E, error]) (rest []E, err error) {
	if changes == nil {
		return nil, errors.New("keyed: the sequence of changes is nil")
	}
	for change, err := range changes {
		if err != nil {
			return nil, err
		}
		if err := d.Submit(ctx, change.Key(), change); err != nil {
			return []E{change}, err
		}
	}
	return nil, nil
}
