package engine

import (
	"errors"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// ErrClusterChanged is wrapped by the error of a watch whose history is no longer
// the cluster's.
var ErrClusterChanged = errors.New("watchstream: the cluster was rolled back or replaced")

var (
	errNoReason  = errors.New("watchstream: the server cancelled the watch and gave no reason")
	errMalformed = errors.New("watchstream: the server sent events that are empty or out of order")
	errNoCursor  = errors.New("watchstream: the watch cannot be resumed, because the server never said at which revision it began")
)

// cancellation is the ending for a watch that the server refused or cancelled.
func cancellation(h Header, reason string) Ending {
	return Ending{Header: h.at(0), Err: reasonError(reason), Reason: reason}
}

// reasonError returns etcd's own error value where the reason names one.
func reasonError(reason string) error {
	if reason == "" {
		return errNoReason
	}
	// Some reasons are a gRPC status, printed.
	if _, desc, ok := strings.Cut(reason, " desc = "); ok {
		if known, ok := errors.AsType[rpctypes.EtcdError](rpctypes.Error(errors.New(desc))); ok {
			return known
		}
	}
	return rpctypes.Error(errors.New(reason))
}

// StaleToken reports whether a fresh auth token would mend err.
func StaleToken(err error) bool {
	return errors.Is(err, rpctypes.ErrInvalidAuthToken) ||
		errors.Is(err, rpctypes.ErrAuthOldRevision) ||
		errors.Is(err, rpctypes.ErrUserEmpty) // auth was enabled after the stream opened
}
