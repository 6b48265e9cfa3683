package wire

import (
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// toEnd, as the end of a range, means that it has none.
const toEnd = "\x00"

// Start returns the first key of the range. etcd reads an empty key as the lowest there is.
func (s *Spec) Start() string { return max(s.Key, "\x00") }

// Valid reports whether etcd would accept the range.
func (s *Spec) Valid() bool { return s.End == "" || s.End == toEnd || s.Start() < s.End }

// Reaches reports whether key is not beyond the range.
func (s *Spec) Reaches(key string) bool {
	if s.End == "" {
		return key <= s.Start()
	}
	return s.End == toEnd || key < s.End
}

// ReachesAsFar reports whether no key of other is beyond the range.
func (s *Spec) ReachesAsFar(other *Spec) bool {
	switch {
	case other.End == "":
		return s.Reaches(other.Start())
	case s.End == "":
		return other.End != toEnd && other.End <= s.Start()
	default:
		return s.End == toEnd || (other.End != toEnd && other.End <= s.End)
	}
}

// Covers reports whether a watch of s, which has no filters, brings all that a watch of inner needs.
// etcd times its periodic progress notices by each watch's own events, so no other can supply those.
func (s *Spec) Covers(inner *Spec) bool {
	return s.Start() <= inner.Start() && s.ReachesAsFar(inner) && inner.Valid() && !inner.ProgressNotify &&
		(s.PrevKV || !inner.PrevKV)
}

// Filters reports whether the watch leaves out events of that type.
func (s *Spec) Filters(ev *mvccpb.Event) bool {
	return (s.FilterPut && ev.Type == clientv3.EventTypePut) || (s.FilterDelete && ev.Type == clientv3.EventTypeDelete)
}
