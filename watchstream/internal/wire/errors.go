package wire

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// DuplicateIDReason is how etcd refuses a create that repeats the id of a watch.
const DuplicateIDReason = "mvcc: duplicate watch ID provided on the WatchStream"

// learnerReason is spelled out because client 3.5 has another name for this error.
const learnerReason = "etcdserver: rpc not supported for learner"

var errNoReason = errors.New("watchstream: the server cancelled the watch and gave no reason")

// ReasonError returns the error for a watch that the server refused or cancelled. It is
// etcd's own error value where the reason names one.
func ReasonError(reason string) error {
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

// StreamError returns what callers get for an error that has ended their stream. That is etcd's own
// error value where there is one, and wraps ours where a proxy has passed that on as text.
func StreamError(err, ours error) error {
	if detail, ok := strings.CutPrefix(status.Convert(err).Message(), ours.Error()); ok {
		return fmt.Errorf("%w%s", ours, detail)
	}
	return rpctypes.Error(err)
}

// StaleToken reports whether a fresh auth token would mend err.
func StaleToken(err error) bool {
	return errors.Is(err, rpctypes.ErrInvalidAuthToken) ||
		errors.Is(err, rpctypes.ErrAuthOldRevision) ||
		errors.Is(err, rpctypes.ErrUserEmpty) // auth was enabled after the stream opened
}

// Denied reports whether err is etcd's refusal of the user, or of its token.
func Denied(err error) bool { return StaleToken(err) || errors.Is(err, rpctypes.ErrPermissionDenied) }

// EventTooLarge returns the error for an event that is over the client's limit on messages.
func EventTooLarge(size, limit int) error {
	return status.Errorf(codes.ResourceExhausted, "watchstream: an event is larger than the client may receive "+
		"(%d vs. %d bytes): raise MaxCallRecvMsgSize", size, limit)
}

// Code returns the gRPC code of err, also where etcd's client has turned it into an
// error of its own.
func Code(err error) codes.Code {
	if etcdErr, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		return etcdErr.Code()
	}
	return status.Code(err)
}

// FromLearner reports whether err is a learner's refusal to serve.
func FromLearner(err error) bool { return rpctypes.ErrorDesc(err) == learnerReason }

// Retryable reports whether err, which ended a session, is of a kind that passes.
// Before a stream has opened, errors also come from logging in.
func Retryable(err error, opened, requiresLeader bool) bool {
	// The code as it was sent comes first, since etcd's client has its own for each text.
	sent := status.Code(err)
	err = rpctypes.Error(err)
	code := Code(err)
	switch {
	case errors.Is(err, rpctypes.ErrNoLeader):
		return !opened && !requiresLeader
	case sent == codes.Unavailable || code == codes.Unavailable || code == codes.Internal:
		return true
	case is(err, rpctypes.ErrGRPCNotCapable): // a member that is still starting
		return true
	case code == codes.Canceled: // as grpc-proxy ends a stream that falls behind
		return rpctypes.ErrorDesc(err) != "grpc: the client connection is closing"
	case opened:
		return false
	default:
		return code == codes.DeadlineExceeded || errors.Is(err, context.DeadlineExceeded) ||
			is(err, rpctypes.ErrGRPCRequestTooManyRequests) || StaleToken(err) || LostToElection(err)
	}
}

// LostToElection reports whether etcd gave a request up while it changed or lacked its leader. That leaves
// out ErrNoLeader, which only a caller who asked for it gets.
func LostToElection(err error) bool {
	if err == nil {
		return false
	}
	return strings.HasPrefix(rpctypes.ErrorDesc(err), rpctypes.ErrTimeout.Error()) || is(err, rpctypes.ErrGRPCLeaderChanged) ||
		strings.HasPrefix(rpctypes.ErrorDesc(err), "raft") // "raft proposal dropped", as a leader hands over
}

// is compares by text, since the codes of etcd's errors differ between releases.
func is(err, etcdErr error) bool { return rpctypes.ErrorDesc(err) == rpctypes.ErrorDesc(etcdErr) }

// Oversized returns the size of the message that gRPC found too large.
func Oversized(err error) (size int, ok bool) {
	st := status.Convert(err)
	_, sizes, found := strings.Cut(st.Message(), "larger than max (")
	if !found || st.Code() != codes.ResourceExhausted {
		return 0, false
	}
	_, err = fmt.Sscan(sizes, &size)
	return size, err == nil
}
