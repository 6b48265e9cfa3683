// Command stress puts etcd's stock watch client and watchstream under the same
// load, and shows what each delivered. See docs/stress.md, or run it with --help.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/report"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/scenario"
)

// The exit codes are etcdctl's, and a shell's for Ctrl-C.
const (
	exitFailed       = 1
	exitNoConnection = 2
	exitBadArguments = 128
	exitInterrupted  = 130
)

// An exit is an error with its exit code. Any other error is a bad argument.
type exit struct {
	code  int
	cause error
}

func (e exit) Error() string { return e.cause.Error() }

func main() { os.Exit(run()) }

func run() int {
	if served, err := scenario.ServeChild(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return exitFailed
	} else if served {
		return 0
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// A closed pipe must come back as an error, and not end the process before it has cleaned up.
	signal.Ignore(syscall.SIGPIPE)

	err := newRootCommand().ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "stress:", report.Printable(err.Error()))
	if e, ok := errors.AsType[exit](err); ok {
		return e.code
	}
	return exitBadArguments
}
