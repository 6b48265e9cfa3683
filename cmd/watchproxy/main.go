// Command watchproxy stands between etcd and clients that cannot import watchstream.
// See docs/proxy.md, or run it with --help.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

func main() { os.Exit(terminal.Finish("watchproxy", run(os.Args[1:]))) }

func run(args []string) error {
	f, err := parseFlags(args)
	if errors.Is(err, pflag.ErrHelp) {
		fmt.Print(usage())
		return nil
	} else if err != nil {
		return err
	}
	if f.version {
		fmt.Println(versionLine())
		return nil
	}
	logger, err := f.newLogger()
	if err != nil {
		return err
	}
	quietGRPC()
	// A log that nobody reads any more must not end the process. Nor must a request to reload, which
	// has nothing to do: files are read whenever they are needed.
	signal.Ignore(syscall.SIGPIPE, syscall.SIGHUP)
	if f.srvDomain != "" {
		if f.endpoints, err = f.discover(); err != nil {
			return err
		}
	}
	ctx, stop := signalContext()
	defer stop()
	return f.serve(ctx, logger)
}
