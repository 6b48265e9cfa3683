package check

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// A watch is a stream with one watcher. It notes when each response arrives, however late that is read.
type watch struct {
	stream   pb.Watch_WatchClient
	arrivals chan arrival
	// err is why the stream ended. It is set before arrivals is closed.
	err    error
	cancel context.CancelFunc
}

type arrival struct {
	*pb.WatchResponse
	at time.Time
}

// backlog holds every response to a check's writes.
const backlog = 2 * maxWrites

// create sends request on a new stream that lasts as long as life, and waits for the answer as long as ctx.
func (e *endpoint) create(ctx, life context.Context, request *pb.WatchCreateRequest) (*watch, *pb.WatchResponse, error) {
	life, cancel := context.WithCancel(life)
	// Opening a stream blocks too, if the connection has to be made again.
	stop := context.AfterFunc(ctx, cancel)
	stream, err := pb.NewWatchClient(e.conn()).Watch(e.signed(life))
	stop()
	if err != nil {
		cancel()
		return nil, nil, cmp.Or(ctx.Err(), err)
	}
	w := &watch{stream: stream, arrivals: make(chan arrival, backlog), cancel: cancel}
	go w.receive()
	w.send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}})
	answer, err := w.next(ctx)
	if err != nil {
		w.close()
		return nil, nil, err
	}
	return w, answer.WatchResponse, nil
}

// openWatch watches a prefix from a revision, or from now if that is zero.
func (e *endpoint) openWatch(ctx, life context.Context, prefix string, from int64) (*watch, error) {
	return retrySigned(ctx, e, func() (*watch, error) {
		w, answer, err := e.create(ctx, life, &pb.WatchCreateRequest{
			Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix)), StartRevision: from,
		})
		if err != nil {
			return nil, err
		}
		if err := ending(answer); err != nil {
			w.close()
			return nil, err
		}
		return w, nil
	})
}

// probe asks for a watch that every server refuses, with or without a login. The refusal tells
// what kind of server it is, and etcd's has the member's own revision.
func (e *endpoint) probe(ctx context.Context) (*pb.WatchResponse, error) {
	key := []byte("watchstream-probe")
	w, answer, err := e.create(ctx, ctx, &pb.WatchCreateRequest{Key: key, RangeEnd: key, StartRevision: -1})
	if err != nil {
		return nil, err
	}
	w.close()
	return answer, nil
}

// send has no error to return: if it fails the stream has ended, and next says why.
func (w *watch) send(request *pb.WatchRequest) { _ = w.stream.Send(request) }

func (w *watch) receive() {
	defer close(w.arrivals)
	for {
		resp, err := w.stream.Recv()
		if errors.Is(err, io.EOF) {
			err = errors.New("the server closed the stream")
		}
		if err != nil {
			w.err = err
			return
		}
		w.arrivals <- arrival{resp, time.Now()}
	}
}

// next returns what has already arrived even if ctx has ended.
func (w *watch) next(ctx context.Context) (arrival, error) {
	done := ctx.Done()
	if len(w.arrivals) > 0 {
		done = nil
	}
	select {
	case a, ok := <-w.arrivals:
		if !ok {
			return a, cmp.Or(ctx.Err(), w.err)
		}
		return a, nil
	case <-done:
		return arrival{}, ctx.Err()
	}
}

// close returns when the stream's goroutine has ended.
func (w *watch) close() {
	w.cancel()
	for range w.arrivals { // it only drains
	}
}

var errCompacted = errors.New("the watch's revision has been compacted")

// ending returns why resp ends its watch, or nil if it does not.
func ending(resp *pb.WatchResponse) error {
	switch {
	case resp.GetCompactRevision() != 0:
		return errCompacted
	case resp.GetCanceled():
		return errors.New(cmp.Or(resp.GetCancelReason(), "the server cancelled the watch and gave no reason"))
	default:
		return nil
	}
}
