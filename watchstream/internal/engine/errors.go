package engine

import (
	"errors"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

var (
	errMalformed = errors.New("watchstream: the server sent events that are empty or out of order")
	errNoCursor  = errors.New("watchstream: the watch cannot be resumed, because the server never said at which revision it began")
)

// cancellation is the ending for a watch that the server refused or cancelled.
func cancellation(h wire.Header, reason string) Ending {
	return Ending{Header: h.At(0), Err: wire.ReasonError(reason), Reason: reason, RefusedAt: h.Revision}
}
