package informer

import "time"

// Status says how an informer is doing. It is working if Synced is set and
// LastError is nil.
type Status struct {
	// Synced is set, for good, once the first list is complete.
	Synced bool
	// Revision is that of the local copy. On a quiet prefix it may stay behind
	// etcd's without the copy being out of date.
	Revision int64
	// Keys is the number of keys in the copy. InvalidKeys is how many of them
	// have a value that a [Typed] informer could not decode.
	Keys, InvalidKeys int
	// LastContact is when etcd last answered a read or sent a watch response,
	// other than with an error. It is zero until then.
	LastContact time.Time
	// LastError is why the copy may be out of date, or why the informer has
	// stopped. It is nil again once what failed has succeeded.
	LastError error
}

// Status returns the informer's status. It neither waits nor contacts etcd, and
// works after Stop. An informer that nobody reads from checks on etcd every 10
// to 20 seconds, so a failure shows even if the watch stays silent about it.
func (inf *Informer) Status() Status { return Status(inf.mirror().Status()) }
