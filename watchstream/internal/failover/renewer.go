package failover

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// renewer is one stream of a keepAlive, whose mutex guards it.
type renewer struct {
	call      *keepAlive
	placement placement
	ctx       context.Context
	close     context.CancelFunc
	// requests has room for a window, so that sending never blocks.
	requests chan int64
	inFlight []*renewal
	// progressed is when it last answered, or got a renewal while it had none. roundTrip is how long the
	// wait before its last answer was.
	progressed time.Time
	roundTrip  time.Duration
	// repeated is set once its renewals have been charged to the budget.
	repeated bool
}

func (k *keepAlive) newRenewer() *renewer {
	r := &renewer{call: k, placement: placement{calls: k.calls}, requests: make(chan int64, window)}
	r.ctx, r.close = context.WithCancel(r.placement.in(k.ctx))
	return r
}

func (r *renewer) send(w *renewal) {
	if len(r.inFlight) == 0 {
		r.progressed = time.Now()
	}
	w.on, r.inFlight = r, append(r.inFlight, w)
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
	return w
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
