package check

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
)

// Even if each call were tried as often as retry allows, these would make under 100 requests.
const (
	maxWrites     = 5
	maxCandidates = 5
)

const (
	// headStart is how long an endpoint has to grant the lease before the next is asked as well.
	headStart = 250 * time.Millisecond
	value     = "written by watchstream's stress check"
)

// A write is a put that was acknowledged.
type write struct {
	key      string
	revision int64
	began    time.Time
}

func lastRevision(writes []write) int64 {
	if len(writes) == 0 {
		return 0
	}
	return writes[len(writes)-1].revision
}

// A writer makes the writes that all endpoints watch for, so that their number does not grow with the list.
type writer struct {
	prefix     string
	limit      time.Duration
	candidates []*endpoint

	via       *endpoint // nil until the lease is granted
	lease     int64
	writes    []write
	err       error
	removeErr error
}

// newWriter chooses from the endpoints that answered a quorum read: the quickest for each member.
func newWriter(endpoints []*endpoint, prefix string, limit time.Duration) *writer {
	w := &writer{prefix: prefix, limit: limit}
	byReadTime := func(a, b *endpoint) int { return cmp.Compare(a.readTime, b.readTime) }
	for _, e := range slices.SortedStableFunc(slices.Values(endpoints), byReadTime) {
		known := slices.ContainsFunc(w.candidates, func(other *endpoint) bool { return other.member == e.member })
		if e.quorumRevision != 0 && !known && len(w.candidates) < maxCandidates {
			w.candidates = append(w.candidates, e)
		}
	}
	return w
}

// write is the second step.
func (w *writer) write(ctx context.Context) {
	if len(w.candidates) == 0 {
		return
	}
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, w.limit)
	defer cancel()
	w.err = w.grant(ctx)
	for w.err == nil && len(w.writes) < maxWrites {
		w.err = w.put(ctx)
		// A slow cluster gets fewer writes, which leaves time for their events.
		if time.Since(began) > w.limit/4 {
			return
		}
	}
}

// grant takes the lease, and settles on the endpoint that grants it first. A lagging member of an
// idle cluster answers reads as quickly as any, and only this shows it up. All are asked for the same id,
// so there is one lease however many grant it.
func (w *writer) grant(ctx context.Context) (err error) {
	type outcome struct {
		via   *endpoint
		lease int64
		err   error
	}
	var attempts sync.WaitGroup
	defer attempts.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	id := 1 + rand.Int64N(math.MaxInt64)
	outcomes := make(chan outcome, len(w.candidates))
	for i, e := range w.candidates {
		attempts.Go(func() {
			select {
			case <-time.After(time.Duration(i) * headStart):
				lease, err := e.grant(ctx, id)
				outcomes <- outcome{e, lease, err}
			case <-ctx.Done():
				outcomes <- outcome{err: ctx.Err()}
			}
		})
	}
	for range w.candidates {
		o := <-outcomes
		if o.err == nil {
			w.via, w.lease = o.via, o.lease
			return nil
		}
		err = cmp.Or(err, o.err)
	}
	return err
}

func (e *endpoint) grant(ctx context.Context, id int64) (lease int64, err error) {
	resp, err := retrySigned(ctx, e, func() (*pb.LeaseGrantResponse, error) {
		return pb.NewLeaseClient(e.conn()).LeaseGrant(e.signed(ctx), &pb.LeaseGrantRequest{ID: id, TTL: target.LeaseSeconds})
	})
	if is(err, rpctypes.ErrGRPCLeaseExist) {
		return id, nil
	}
	return resp.GetID(), err // kine chooses its own
}

// put gives each attempt a key of its own, as one that fails may still have an event.
func (w *writer) put(ctx context.Context) error {
	attempt := 0
	done, err := retrySigned(ctx, w.via, func() (write, error) {
		attempt++
		key, began := w.prefix+strconv.Itoa(len(w.writes)+1)+"."+strconv.Itoa(attempt), time.Now()
		resp, err := pb.NewKVClient(w.via.conn()).Put(w.via.signed(ctx), &pb.PutRequest{Key: []byte(key), Value: []byte(value), Lease: w.lease})
		return write{key, resp.GetHeader().GetRevision(), began}, err
	})
	if err == nil {
		w.writes = append(w.writes, done)
	}
	return err
}

// remove revokes the lease, which also makes a write that is still in flight fail.
func (w *writer) remove(ctx context.Context, limit time.Duration) {
	if w.via == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	_, w.removeErr = retrySigned(ctx, w.via, func() (*pb.LeaseRevokeResponse, error) {
		return pb.NewLeaseClient(w.via.conn()).LeaseRevoke(w.via.signed(ctx), &pb.LeaseRevokeRequest{ID: w.lease})
	})
}

// asked names the endpoints to which a write that failed was sent.
func (w *writer) asked() string {
	if w.via != nil {
		return w.via.address
	}
	var addresses []string
	for _, e := range w.candidates {
		addresses = append(addresses, e.address)
	}
	return strings.Join(addresses, " or ")
}

func (w *writer) report(found *result.Check) {
	found.Writes = len(w.writes)
	through := w.asked()
	switch {
	case len(w.candidates) == 0:
		found.Notes = append(found.Notes, "Nothing was written, because no endpoint answered a quorum read.")
	case is(w.err, rpctypes.ErrGRPCPermissionDenied):
		// That is no fault of the cluster's.
		found.Notes = append(found.Notes, "Events and history went unchecked, because this user may not write under the prefix.")
	case timedOut(w.err):
		found.Failures = append(found.Failures, fmt.Sprintf("A write through %s was not acknowledged within --command-timeout (%v).", through, w.limit))
	case w.err != nil:
		found.Failures = append(found.Failures, fmt.Sprintf("A write could not be made through %s: %s.", through, describe(w.err)))
	}
	if w.removeErr != nil && len(w.writes) > 0 {
		found.Notes = append(found.Notes, fmt.Sprintf("The keys could not be removed, and will expire within %d s: %s.", target.LeaseSeconds, describe(w.removeErr)))
	}
}
