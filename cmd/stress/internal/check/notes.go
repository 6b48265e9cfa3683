package check

import (
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// A server is a kind of thing that answers at an endpoint. Our own proxy passes a probe on, and so
// counts as what is behind it.
type server uint8

const (
	unknown server = iota
	foreign        // grpc-proxy, kine or the like
	oldEtcd
	currentEtcd
)

// serverOf tells servers apart by their answer to a probe, as the library does.
func serverOf(answer *pb.WatchResponse) server {
	switch {
	case !answer.GetCanceled() || answer.GetHeader().GetMemberId() == 0:
		return foreign
	case answer.GetCancelReason() == rpctypes.ErrCompacted.Error():
		return currentEtcd
	default:
		return oldEtcd
	}
}

// slowEvent is a delay that is worth a note. No verdict depends on it.
const slowEvent = time.Second

func (e *endpoint) note(sentence string) {
	if !slices.Contains(e.notes, sentence) {
		e.notes = append(e.notes, sentence)
	}
}

func (e *endpoint) allNotes() []string {
	var notes []string
	switch {
	case e.learner:
		notes = append(notes, "A learner, which serves no watches until it is promoted.")
	case e.server == oldEtcd:
		notes = append(notes, "etcd before 3.4.38, 3.5.24 or 3.6.6, whose progress cannot be trusted: it may overtake events.")
	case e.server == foreign && e.member != 0:
		notes = append(notes, "grpc-proxy, which answers no progress request and can skip events in a catch-up of over 1,000 revisions.")
	case e.server == foreign && e.quorumRevision != 0:
		notes = append(notes, "Not etcd, but kine or the like. Its progress went unchecked.")
	}
	if e.eventTime != nil && e.eventTime.Duration() >= slowEvent {
		notes = append(notes, fmt.Sprintf("Slow: an event came %v after its write began.", *e.eventTime))
	}
	return append(notes, e.notes...)
}
