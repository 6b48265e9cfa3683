package failover

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// A window is how many renewals one stream may have in flight. A follower passes them on to its leader
// one at a time, so once they queue there, more are quicker on another stream. A long link only delays
// them, and needs a wide window.
const (
	minWindow, maxWindow = 64, 1024
	// windowGrowth is added for each answer that has not queued.
	windowGrowth = 4
	// maxQueueing is how much slower than the stream's fastest such an answer may be.
	maxQueueing = 100 * time.Millisecond
)

// renewer is one stream of a keepAlive, whose mutex guards it.
type renewer struct {
	call      *keepAlive
	placement placement
	ctx       context.Context
	close     context.CancelFunc
	// requests has room for the widest window, so that sending never blocks.
	requests chan int64
	inFlight []*renewal
	window   int
	// fastest is the shortest time that an answer has taken, or 0 before the first.
	fastest time.Duration
	// progressed is when it last answered, or got a renewal while it had none. roundTrip is how long the
	// wait before its last answer was.
	progressed time.Time
	roundTrip  time.Duration
	// repeated is set once its renewals have been charged to the budget.
	repeated bool
}

func (k *keepAlive) newRenewer() *renewer {
	r := &renewer{call: k, placement: placement{calls: k.calls}, requests: make(chan int64, maxWindow), window: minWindow}
	r.ctx, r.close = context.WithCancel(r.placement.in(k.ctx))
	return r
}

func (r *renewer) send(w *renewal) {
	if len(r.inFlight) == 0 {
		r.progressed = time.Now()
	}
	w.on, w.sent, r.inFlight = r, time.Now(), append(r.inFlight, w)
	r.requests <- w.id
}

// settle returns the renewal that an answer for the lease belongs to, or nil.
func (r *renewer) settle(id int64) *renewal {
	i := slices.IndexFunc(r.inFlight, func(w *renewal) bool { return w.id == id })
	if i < 0 {
		return nil
	}
	w := r.inFlight[i]
	r.inFlight = slices.Delete(r.inFlight, i, i+1)
	r.roundTrip, r.progressed, r.repeated = min(time.Since(r.progressed), r.call.calls.monitor.timeout/4), time.Now(), false
	if w.on == r {
		r.adjustWindow(time.Since(w.sent))
	}
	return w
}

func (r *renewer) adjustWindow(took time.Duration) {
	if r.fastest == 0 || took < r.fastest {
		r.fastest = took
	}
	switch {
	case took-r.fastest > maxQueueing:
		r.window = max(r.window-1, minWindow)
	case r.call.unsent.Len() > 0:
		r.window = min(r.window+windowGrowth, maxWindow)
	}
}

func (r *renewer) run(stream grpc.ClientStream) {
	defer r.close()
	go func() {
		for {
			select {
			case id := <-r.requests:
				_ = stream.SendMsg(&pb.LeaseKeepAliveRequest{ID: id}) // receiving has the reason for a failure
			case <-r.ctx.Done():
				return
			}
		}
	}()
	header, _ := stream.Header()
	for {
		resp := new(pb.LeaseKeepAliveResponse)
		if err := stream.RecvMsg(resp); err != nil {
			r.call.failed(r, err, stream.Trailer())
			return
		}
		r.call.answered(r, resp, header)
	}
}
