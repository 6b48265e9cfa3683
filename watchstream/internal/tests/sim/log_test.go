package sim

import (
	"fmt"
	"math"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// log is the transcript of a run. A nil one records nothing.
type log struct{ lines []string }

func (l *log) printf(format string, args ...any) {
	if l != nil {
		l.lines = append(l.lines, fmt.Sprintf(format, args...))
	}
}

func (l *log) opened(d *driver) {
	l.printf("stream %d opens on %s", d.number, memberName(d.conn.member))
}

func (l *log) closed(d *driver, cause error) {
	if cause != nil {
		l.printf("stream %d fails: %v", d.number, cause)
	} else {
		l.printf("stream %d closes", d.number)
	}
}

func (l *log) sent(d *driver, r wire.Request) {
	if l != nil {
		l.printf("stream %d > %s", d.number, describeRequest(r))
	}
}

func (l *log) received(d *driver, r *pb.WatchResponse) {
	if l != nil {
		l.printf("stream %d < %s", d.number, describeResponse(r))
	}
}

func describeRequest(r wire.Request) string {
	switch {
	case r.Kind == wire.Progress:
		return "progress?"
	case r.Kind == wire.Cancel:
		return fmt.Sprintf("cancel #%d", r.ID)
	case r.Start < 0:
		return "probe"
	case r.Start == math.MaxInt64:
		return fmt.Sprintf("sweep #%d", r.ID)
	case r.Start > 0:
		return fmt.Sprintf("create #%d %s from %d", r.ID, describeSpec(r.Spec), r.Start)
	default:
		return fmt.Sprintf("create #%d %s", r.ID, describeSpec(r.Spec))
	}
}

func describeSpec(s wire.Spec) string {
	if s.End == "" {
		return s.Key
	}
	return s.Key + ".." + s.End
}

func describeResponse(r *pb.WatchResponse) string {
	revision := r.GetHeader().GetRevision()
	switch {
	case r.Created && r.CancelReason == rpctypes.ErrCompacted.Error():
		return fmt.Sprintf("probe answered at %d", revision)
	case r.Created && r.CancelReason == wire.DuplicateIDReason:
		return fmt.Sprintf("duplicate id at %d", revision)
	case r.Created && r.Canceled:
		return fmt.Sprintf("refused at %d: %v", revision, wire.ReasonError(r.CancelReason))
	case r.Created:
		return fmt.Sprintf("created #%d at %d", r.WatchId, revision)
	case r.CompactRevision != 0:
		return fmt.Sprintf("#%d is compacted at %d", r.WatchId, r.CompactRevision)
	case r.Canceled:
		return fmt.Sprintf("cancelled #%d", r.WatchId)
	case len(r.Events) > 0:
		return fmt.Sprintf("#%d has %s", r.WatchId, describeEvents(r.Events))
	default:
		return fmt.Sprintf("progress at %d", revision)
	}
}

func describeEvents(events []*mvccpb.Event) string {
	var each []string
	for _, ev := range events {
		each = append(each, fmt.Sprintf("%s@%d", ev.Kv.Key, ev.Kv.ModRevision))
	}
	return strings.Join(each, " ")
}
