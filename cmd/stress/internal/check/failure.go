package check

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// A failure's predicate makes a sentence when it follows the endpoint's address.
type failure struct {
	cause     result.Cause
	predicate string
}

func (f *failure) Error() string { return f.predicate }

// A step is something that an endpoint is asked to do, in words that follow "did not".
type step string

const (
	loggingIn  step = "answer a login"
	reading    step = "answer a quorum read"
	opening    step = "open a watch"
	delivering step = "deliver the events of acknowledged writes"
	replaying  step = "deliver its history to a watch from a past revision"
	reporting  step = "answer a progress request"
)

// A stall is a step that got no answer.
type stall struct {
	step   step
	waited time.Duration
}

func (s stall) String() string {
	return fmt.Sprintf("did not %s within %v", s.step, result.InMillis(s.waited))
}

// failureOf names the cause of an error that was not a timeout.
func (e *endpoint) failureOf(err error, during step) *failure {
	if f, ok := errors.AsType[*failure](err); ok {
		return f
	}
	user := e.target.User
	switch {
	case is(err, rpctypes.ErrGRPCNoLeader):
		return &failure{result.NoLeader, noLeader}
	case is(err, rpctypes.ErrGRPCAuthFailed):
		return &failure{result.Login, fmt.Sprintf("refuses the login of %q: invalid user ID or password", user)}
	case is(err, rpctypes.ErrGRPCUserEmpty):
		return &failure{result.Login, "requires a login: give --user"}
	case is(err, rpctypes.ErrGRPCPermissionDenied) && user == "":
		return &failure{result.Permission, "denies permission to read the prefix: give --user or choose another --prefix"}
	case is(err, rpctypes.ErrGRPCPermissionDenied):
		return &failure{result.Permission, fmt.Sprintf("denies %q permission to read the prefix: choose another --prefix", user)}
	case status.Code(err) == codes.Unavailable && !strings.HasPrefix(describe(err), "etcdserver: "):
		return &failure{result.Unreachable, fmt.Sprintf("became unreachable, and did not %s: %s", during, describe(err))}
	default:
		return &failure{result.OtherError, fmt.Sprintf("did not %s: %s", during, describe(err))}
	}
}

const noLeader = "has no leader: it is cut off from its peers, or the cluster has lost its quorum"

func describe(err error) string { return status.Convert(err).Message() }

// is goes by the text, as that is all that is left of an error in a watch's refusal or behind grpc-proxy.
func is(err error, kinds ...error) bool {
	return err != nil && slices.ContainsFunc(kinds, func(kind error) bool { return strings.Contains(err.Error(), describe(kind)) })
}

// timedOut includes the server's timeouts, as it may notice our deadline before we do.
func timedOut(err error) bool {
	return status.Code(err) == codes.DeadlineExceeded || is(err, context.DeadlineExceeded, rpctypes.ErrGRPCTimeout)
}
