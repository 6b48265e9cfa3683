package delivery

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// keptEndings is how many of the latest endings are kept.
	keptEndings = 100
	// keptKey is how many bytes of a key are kept with each. A key may have over a million.
	keptKey = 512
)

// Reason is the kind of error that a watch has ended with. It is a metric's label, so there are few.
type Reason uint8

const (
	compacted Reason = iota
	noLeader
	denied
	clusterChanged
	overLimit
	other
	reasons
)

func (r Reason) String() string {
	return [reasons]string{
		compacted: "compacted", noLeader: "no_leader", denied: "denied", clusterChanged: "cluster_changed", overLimit: "limit", other: "other",
	}[r]
}

func reasonOf(e engine.Ending) Reason {
	switch {
	case e.CompactRevision != 0 || errors.Is(e.Err, rpctypes.ErrCompacted):
		return compacted
	case errors.Is(e.Err, rpctypes.ErrNoLeader):
		return noLeader
	case wire.Denied(e.Err) || errors.Is(e.Err, rpctypes.ErrAuthFailed):
		return denied
	case errors.Is(e.Err, wire.ErrClusterChanged):
		return clusterChanged
	case wire.Code(e.Err) == codes.ResourceExhausted:
		return overLimit
	default:
		return other
	}
}

// EndedWatch describes to people a watch that has ended with an error.
type EndedWatch struct {
	Time time.Time
	// Key and End may be cut short. Client is the name of a tap's client, or "".
	Key, End, Client string
	Reason           Reason

	err             error
	compactRevision int64
}

// Message returns the error's text.
func (w EndedWatch) Message() string {
	if w.compactRevision != 0 {
		return fmt.Sprintf("%v, up to revision %d", rpctypes.ErrCompacted, w.compactRevision)
	}
	return fmt.Sprint(w.err)
}

// endings is the record of the watches that have ended with an error.
type endings struct {
	counts [reasons]uint64
	// latest grows to keptEndings. After that, each new one takes the place of the oldest, which is at next.
	latest []EndedWatch
	next   int
}

func (r *endings) add(e engine.Ending, client string) {
	w := EndedWatch{
		Time: time.Now(), Key: cutKey(e.Spec.Key), End: cutKey(e.Spec.End), Client: client,
		Reason: reasonOf(e), err: e.Err, compactRevision: e.CompactRevision,
	}
	r.counts[w.Reason]++
	if len(r.latest) < keptEndings {
		r.latest = append(r.latest, w)
		return
	}
	r.latest[r.next] = w
	r.next = (r.next + 1) % keptEndings
}

func cutKey(key string) string {
	if len(key) > keptKey {
		return strings.Clone(key[:keptKey])
	}
	return key
}

// Endings returns how many watches have ended for each [Reason], and the latest of them, newest first. It
// takes the mutex.
func (h *Hub) Endings() (counts [reasons]uint64, latest []EndedWatch) {
	h.lock()
	defer h.unlock()
	r := &h.endings
	for i := len(r.latest) - 1; i >= 0; i-- {
		latest = append(latest, r.latest[(r.next+i)%len(r.latest)])
	}
	return r.counts, latest
}
