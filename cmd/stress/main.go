// Command stress puts etcd's stock watch client and watchstream under the same
// load, and shows what each delivered. See docs/stress.md, or run it with --help.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/scenario"
)

func main() { os.Exit(run()) }

func run() int {
	if served, err := scenario.ServeChild(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return terminal.Failed
	} else if served {
		return 0
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// A closed pipe must come back as an error, and not end the process before it has cleaned up.
	signal.Ignore(syscall.SIGPIPE)

	return terminal.Finish("stress", newRootCommand().ExecuteContext(ctx))
}
