package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

const overview = `watchproxy serves etcd's watches from few watchers on etcd, and cannot be wedged by its clients.
It passes every other gRPC call on to a member that is well. It has no login of its own.

Usage:
  watchproxy --endpoints a:2379,b:2379,c:2379 --listen-addr 127.0.0.1:23790

SIGTERM tells clients to reconnect, and they lose nothing.

Exit status: 0 after SIGTERM, 1 if serving fails, 2 for no connection to etcd, 128 for bad
arguments, 130 if interrupted.

Flags:
`

type flags struct {
	endpoints, sharedPrefixes           []string
	listenAddr, advertiseURL            string
	standby                             bool
	metricsAddr                         string
	caCert, cert, key                   string
	shareCert, allowCommonName          bool
	certFile, keyFile, trustedCAFile    string
	maxSendBytes, maxRecvBytes          int
	maxWatches, maxQueued, maxStreams   int
	backlogBudget, watchMemory          int64
	dialTimeout, drainTimeout, autoSync time.Duration
}

func (f *flags) flagSet() *pflag.FlagSet {
	set := pflag.NewFlagSet("watchproxy", pflag.ContinueOnError)
	set.SortFlags = false
	set.SetOutput(io.Discard)
	set.StringSliceVar(&f.endpoints, "endpoints", []string{"127.0.0.1:2379"}, "the members of the etcd cluster")
	set.DurationVar(&f.autoSync, "endpoints-auto-sync-interval", 0, "how often to ask etcd for its members, or 0 for never")
	set.StringVar(&f.listenAddr, "listen-addr", "127.0.0.1:23790", "where clients connect")
	set.StringVar(&f.advertiseURL, "advertise-client-url", "", "the URL to list for every member, so that clients with auto-sync stay with the proxy")
	set.StringVar(&f.metricsAddr, "metrics-addr", "", "where to serve /metrics, /livez, /readyz and /debug/watches over plain HTTP")
	set.StringArrayVar(&f.sharedPrefixes, "shared-prefix", nil, "serve all watches under this prefix from one watcher (may be repeated)")
	set.BoolVar(&f.standby, "standby", false, "keep every watch on two members, so that a fault of one delays no event (doubles the watchers on etcd)")

	set.StringVar(&f.caCert, "cacert", "", "verify etcd's certificates with this CA bundle")
	set.StringVar(&f.cert, "cert", "", "the certificate to show to etcd")
	set.StringVar(&f.key, "key", "", "the key of --cert")
	set.BoolVar(&f.shareCert, "share-cert-with-anyone", false, "accept --cert without --trusted-ca-file, and so let anyone who can connect reach etcd with that certificate")
	set.BoolVar(&f.allowCommonName, "allow-cert-common-name", false, "accept a --cert with a common name, and so give every client that user's permissions (implies --share-cert-with-anyone)")
	set.StringVar(&f.certFile, "cert-file", "", "the certificate to show to clients")
	set.StringVar(&f.keyFile, "key-file", "", "the key of --cert-file")
	set.StringVar(&f.trustedCAFile, "trusted-ca-file", "", "require client certificates, and verify them with this CA bundle")

	set.IntVar(&f.maxSendBytes, "max-send-bytes", 2<<20, "the largest request to pass on to etcd")
	set.IntVar(&f.maxRecvBytes, "max-recv-bytes", math.MaxInt32, "the largest response, or event, to take from etcd")
	set.Int64Var(&f.backlogBudget, "backlog-budget", 256<<20, "bytes of events that may wait for clients before their watches are paused")
	set.Int64Var(&f.watchMemory, "watch-memory", serve.DefaultWatchMemory, "bytes that the watches of all clients may take")
	set.IntVar(&f.maxWatches, "max-watches-per-stream", serve.DefaultMaxWatches, "watches on one stream, past which more are refused")
	set.IntVar(&f.maxQueued, "max-queued-responses", serve.DefaultMaxQueued, "responses that may wait for a client that does not read, past which its stream ends")
	set.IntVar(&f.maxStreams, "max-concurrent-streams", 100_000, "calls and streams on one connection, past which more wait")
	set.DurationVar(&f.dialTimeout, "dial-timeout", 5*time.Second, "how long etcd has to answer at the start, or 0 to serve without waiting for it")
	set.DurationVar(&f.drainTimeout, "drain-timeout", 5*time.Second, "how long calls in flight have to finish after SIGTERM")
	return set
}

func usage() string { return overview + new(flags).flagSet().FlagUsagesWrapped(110) }

func parseFlags(args []string) (*flags, error) {
	f := new(flags)
	set := f.flagSet()
	if err := set.Parse(args); errors.Is(err, pflag.ErrHelp) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("%s: see watchproxy --help", flagFault(err))
	}
	if set.NArg() > 0 {
		return nil, errors.New("there is a stray argument, and watchproxy takes only flags: see watchproxy --help")
	}
	var err error
	if f.endpoints, err = terminal.ParseEndpoints(strings.Join(f.endpoints, ",")); err != nil {
		return nil, fmt.Errorf("--endpoints: %w", err)
	}
	return f, f.check()
}

// flagFault names the flag but not its value, which may be a password that was meant for another program.
func flagFault(err error) string {
	if e, ok := errors.AsType[*pflag.NotExistError](err); ok && e.GetSpecifiedShortnames() == "" {
		return "unknown flag --" + e.GetSpecifiedName()
	}
	return terminal.FlagFault(err)
}

func (f *flags) check() error {
	for _, n := range []struct {
		flag        string
		value, most int64
	}{
		{"max-send-bytes", int64(f.maxSendBytes), math.MaxInt32},
		{"max-recv-bytes", int64(f.maxRecvBytes), math.MaxInt32},
		{"backlog-budget", f.backlogBudget, math.MaxInt64},
		{"watch-memory", f.watchMemory, math.MaxInt64},
		{"max-watches-per-stream", int64(f.maxWatches), math.MaxInt32},
		{"max-queued-responses", int64(f.maxQueued), math.MaxInt32},
		{"max-concurrent-streams", int64(f.maxStreams), math.MaxInt32},
	} {
		if n.value < 1 || n.value > n.most {
			return fmt.Errorf("--%s is %d, and must be from 1 to %d", n.flag, n.value, n.most)
		}
	}
	switch {
	case min(f.dialTimeout, f.drainTimeout, f.autoSync) < 0:
		return errors.New("--dial-timeout, --drain-timeout and --endpoints-auto-sync-interval cannot be negative")
	case f.maxRecvBytes < f.maxSendBytes:
		return fmt.Errorf("--max-recv-bytes is below --max-send-bytes (%d), so a value could be written and never read", f.maxSendBytes)
	case slices.Contains(f.sharedPrefixes, ""):
		return errors.New("--shared-prefix is empty, which would bring every write in the cluster: name a prefix")
	case f.trustedCAFile != "" && f.certFile == "":
		return errors.New("--trusted-ca-file needs --cert-file and --key-file, as clients can show certificates only over TLS")
	}
	return nil
}

// listen takes an address that is bare or, as grpc-proxy's --metrics-addr is, a URL.
func listen(flag, addr string, encrypted bool) (net.Listener, error) {
	scheme, address := terminal.SplitScheme(strings.TrimSuffix(addr, "/"))
	if want := map[bool]string{false: "http", true: "https"}[encrypted]; scheme != "" && scheme != want {
		return nil, fmt.Errorf("%s is served as %s, not as %s", flag, want, scheme)
	}
	if _, port, err := net.SplitHostPort(address); err != nil || port == "" {
		return nil, fmt.Errorf("%s: %q is not host:port", flag, addr)
	}
	l, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return l, nil
}
