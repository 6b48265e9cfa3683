package sim

import (
	"math"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// The model server has the queues of etcd's watch server, and lets the schedule decide
// which of them moves next. So it has the same races, only far more often.

// kind is a kind of server.
type kind int

const (
	currentEtcd kind = iota
	oldEtcd
	foreign // grpc-proxy or kine
)

const forbiddenKey = "z"

// oversizedKey makes a request that is too large for the server.
var oversizedKey = strings.Repeat("y", 200)

// store is the cluster: one history, and members that have applied more or less of it.
type store struct {
	id        uint64
	events    []*mvccpb.Event
	rev       int64
	compacted int64
	applied   []int64
	// token is the generation of auth token that is valid.
	token int
}

func matches(spec wire.Spec, ev *mvccpb.Event) bool {
	key := string(ev.Kv.Key)
	if (spec.FilterPut && ev.Type == clientv3.EventTypePut) || (spec.FilterDelete && ev.Type == clientv3.EventTypeDelete) {
		return false
	}
	return key == spec.Key || (spec.Key < key && key < spec.End)
}

// between returns the events for spec in the revisions (after, upTo].
func (st *store) between(spec wire.Spec, after, upTo int64) []*mvccpb.Event {
	var events []*mvccpb.Event
	for _, ev := range st.events {
		if rev := ev.Kv.ModRevision; after < rev && rev <= upTo && matches(spec, ev) {
			events = append(events, ev)
		}
	}
	return events
}

type serverWatch struct {
	id          int64
	spec        wire.Spec
	start, next int64
	createdAt   int64
	compacted   bool
	// exposed is set if a caller has itself asked to start there, and so to meet etcd's own fault.
	exposed bool
}

// conn is one gRPC stream, and the server's state for it.
type conn struct {
	sim    *sim
	member int
	server kind
	token  int

	requests  []*pb.WatchRequest  // on their way to the server
	watches   []*serverWatch      // in the store
	control   []*pb.WatchResponse // answers, not yet sent
	notices   []*pb.WatchResponse // events and progress, not yet sent
	announced map[int64]bool
	early     map[int64][]*pb.WatchResponse // notices that wait for their Created
	responses []*pb.WatchResponse           // on their way to the client

	nextID     int64
	usedIDs    map[int64]bool
	unanswered int // creates
	// oversized is the size of the request at which the server ended the stream.
	oversized int
}

func (c *conn) rev() int64 { return c.sim.store.applied[c.member] }

func (c *conn) header(rev int64) *pb.ResponseHeader {
	if c.server == foreign && !c.sim.proxy {
		return &pb.ResponseHeader{Revision: rev}
	}
	return &pb.ResponseHeader{ClusterId: c.sim.store.id, MemberId: uint64(c.member + 1), Revision: rev}
}

// accept takes a request from the client, and checks that it was allowed to send it.
func (c *conn) accept(r *pb.WatchRequest) {
	c.requests = append(c.requests, r)
	if create := r.GetCreateRequest(); create != nil {
		c.unanswered++
		if c.server == foreign && (c.unanswered > 1 || create.WatchId != 0) {
			c.sim.failf("a foreign server got id %d with %d creates in flight", create.WatchId, c.unanswered)
		}
	}
	if r.GetCancelRequest() != nil {
		cancels := 0
		for _, r := range c.requests {
			if r.GetCancelRequest() != nil {
				cancels++
			}
		}
		if cancels > control.Window {
			c.sim.failf("%d cancels are in flight", cancels)
		}
	}
}

// read has the server read one request.
func (c *conn) read() bool {
	if len(c.requests) == 0 || c.oversized > 0 {
		return false
	}
	r := c.requests[0]
	c.requests = c.requests[1:]
	switch {
	case string(r.GetCreateRequest().GetKey()) == oversizedKey:
		c.oversized = len(r.GetCreateRequest().Key) + len(r.GetCreateRequest().RangeEnd) + 10
	case r.GetCreateRequest() != nil:
		c.create(r.GetCreateRequest())
	case r.GetCancelRequest() != nil:
		c.cancel(r.GetCancelRequest().WatchId)
	default:
		c.progress()
	}
	return true
}

// ignoresIDs is true of etcd 3.3.
func (c *conn) ignoresIDs() bool { return c.server == oldEtcd && c.sim.seed%2 == 0 }

func (c *conn) find(id int64) int {
	return slices.IndexFunc(c.watches, func(w *serverWatch) bool { return w.id == id })
}

func (c *conn) refusal(r *pb.WatchCreateRequest) string {
	switch {
	case r.StartRevision < 0 && c.server == oldEtcd:
		return "mvcc: watcher range is empty"
	case r.StartRevision < 0:
		return rpctypes.ErrCompacted.Error()
	case c.token != c.sim.store.token:
		return rpctypes.ErrGRPCInvalidAuthToken.Error()
	case matches(wire.Spec{Key: string(r.Key), End: string(r.RangeEnd)}, &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte(forbiddenKey)}}):
		return rpctypes.ErrGRPCPermissionDenied.Error()
	case c.find(r.WatchId) >= 0 && r.WatchId != 0 && !c.ignoresIDs():
		if c.server != currentEtcd {
			c.sim.failf("old etcd got the id of a live watch, which a refusal would mute")
		}
		c.sim.reached["barrier"]++
		if c.sim.seed%7 == 0 {
			return "that id is taken"
		}
		return "mvcc: duplicate watch ID provided on the WatchStream"
	}
	return ""
}

func (c *conn) create(r *pb.WatchCreateRequest) {
	if reason := c.refusal(r); reason != "" {
		h := c.header(c.rev())
		if c.sim.proxy {
			h = &pb.ResponseHeader{}
		}
		c.control = append(c.control, &pb.WatchResponse{Header: h, WatchId: -1, Created: true, Canceled: true, CancelReason: reason})
		return
	}
	w := &serverWatch{id: r.WatchId, start: r.StartRevision, next: r.StartRevision, spec: wire.Spec{
		Key: string(r.Key), End: string(r.RangeEnd), PrevKV: r.PrevKv, Fragment: r.Fragment, ProgressNotify: r.ProgressNotify,
		FilterPut:    slices.Contains(r.Filters, pb.WatchCreateRequest_NOPUT),
		FilterDelete: slices.Contains(r.Filters, pb.WatchCreateRequest_NODELETE),
	}}
	w.createdAt, w.exposed = c.rev(), c.sim.starts[w.start]
	if c.server == foreign || c.ignoresIDs() {
		w.id = c.nextID
		c.nextID++
	}
	sweep := w.start == math.MaxInt64
	if sweep {
		c.sim.reached["sweep"]++
	} else if c.usedIDs[w.id] {
		c.sim.failf("id %d was used twice on a stream", w.id)
	}
	c.usedIDs[w.id] = true
	if w.start > c.rev() && !sweep && c.server == currentEtcd {
		c.sim.failf("a watch from %d would silence progress at %d", w.start, c.rev())
	}
	if w.start == 0 {
		w.next = c.rev() + 1
	}
	c.watches = append(c.watches, w)
	if c.sim.faulty && c.sim.chance(10) { // a write between making the watch and stamping the answer
		c.sim.write()
	}
	h := c.header(c.rev())
	if c.sim.createdWithoutRevision {
		h.Revision = 0
	}
	c.control = append(c.control, &pb.WatchResponse{Header: h, WatchId: w.id, Created: true})
}

func (c *conn) cancel(id int64) {
	if i := c.find(id); i >= 0 {
		c.watches = slices.Delete(c.watches, i, i+1)
		c.control = append(c.control, &pb.WatchResponse{Header: c.header(c.rev()), WatchId: id, Canceled: true})
	}
}

func (c *conn) synced(w *serverWatch) bool {
	return !w.compacted && w.next > c.rev() && w.start <= c.rev()
}

func (c *conn) progress() {
	answer := &pb.WatchResponse{Header: c.header(c.rev()), WatchId: -1}
	unsynced := slices.ContainsFunc(c.watches, func(w *serverWatch) bool { return !c.synced(w) })
	switch {
	case c.server == oldEtcd:
		c.control = append(c.control, answer) // ahead of the events
	case c.server == currentEtcd && len(c.watches) > 0 && !unsynced:
		c.notices = append(c.notices, answer)
	}
}

// periodicProgress sends the notices that WithProgressNotify asks for.
func (c *conn) periodicProgress() {
	for _, w := range c.watches {
		if w.spec.ProgressNotify && c.synced(w) {
			c.notices = append(c.notices, &pb.WatchResponse{Header: c.header(c.rev()), WatchId: w.id})
		}
	}
}

// sync moves one watch that is behind forward by a few revisions.
func (c *conn) sync() bool {
	var behind []*serverWatch
	for _, w := range c.watches {
		if !w.compacted && w.next <= c.rev() {
			behind = append(behind, w)
		}
	}
	if len(behind) > 0 {
		w := behind[0]
		if !c.sim.orderly {
			w = pick(c.sim, behind)
		}
		if at := min(c.sim.store.compacted, c.rev()); w.next < at {
			w.compacted = true
			c.notices = append(c.notices, &pb.WatchResponse{Header: c.header(0), WatchId: w.id, Canceled: true, CompactRevision: at})
			return true
		}
		upTo := min(c.rev(), w.next+c.sim.rng.Int64N(8))
		if c.sim.orderly || (c.sim.proxy && c.sim.proxyCuts == 3) { // near the present, the engine allows for no more in a row
			upTo = c.rev()
		}
		if events := c.fetch(w, upTo); len(events) > 0 {
			c.notify(w, events)
			if c.sim.proxy && upTo < c.rev() { // it takes the header's revision for its position
				c.sim.reached["proxy skip"]++
				c.sim.proxyCuts++
				upTo = c.rev()
			}
		}
		w.next = upTo + 1
		return true
	}
	return false
}

// fetch returns what etcd finds for w, which is less at the very revision that it has compacted.
func (c *conn) fetch(w *serverWatch, upTo int64) (events []*mvccpb.Event) {
	for _, ev := range c.sim.store.between(w.spec, w.next-1, upTo) {
		atEdge := ev.Kv.ModRevision == c.sim.store.compacted && ev.Kv.ModRevision <= w.createdAt && w.start > 0 && c.server != foreign
		switch {
		case atEdge && c.server == oldEtcd && ev.Type == clientv3.EventTypeDelete && ev.Kv.ModRevision == w.start && !w.exposed:
			c.sim.reached["skipped delete"]++
		case w.spec.PrevKV && !atEdge:
			events = append(events, &mvccpb.Event{Type: ev.Type, Kv: ev.Kv, PrevKv: ev.Kv})
		default:
			events = append(events, ev)
		}
	}
	return events
}

func (c *conn) notify(w *serverWatch, events []*mvccpb.Event) {
	for len(events) > 0 {
		n := len(events)
		if w.spec.Fragment && !c.sim.proxy {
			n = 1 + c.sim.rng.IntN(n)
		}
		c.notices = append(c.notices, &pb.WatchResponse{
			Header: c.header(c.rev()), WatchId: w.id, Events: events[:n:n], Fragment: n < len(events),
		})
		events = events[n:]
	}
}

// send is one turn of the server's send loop.
func (c *conn) send() bool {
	if len(c.control) > 0 && (len(c.notices) == 0 || c.sim.chance(c.sim.controlBias)) {
		r := c.control[0]
		c.control = c.control[1:]
		c.responses = append(c.responses, r)
		if c.announced[r.WatchId] = r.Created; r.Created {
			c.responses = append(c.responses, c.early[r.WatchId]...)
			delete(c.early, r.WatchId)
		}
		return true
	}
	if len(c.notices) == 0 {
		return false
	}
	for more := true; more; {
		r := c.notices[0]
		c.notices, more = c.notices[1:], r.Fragment
		if r.WatchId == -1 || c.announced[r.WatchId] {
			c.responses = append(c.responses, r)
		} else {
			c.early[r.WatchId] = append(c.early[r.WatchId], r)
		}
	}
	return true
}
