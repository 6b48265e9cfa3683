package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

const overview = `watchproxy serves etcd's watches from few watchers on etcd, and cannot be wedged by its clients.
It passes every other call, in gRPC or JSON, on to a member that is well. It has no login of its own.

Usage:
  watchproxy --endpoints a:2379,b:2379,c:2379 --listen-addr 127.0.0.1:23790

A flag that is not given is taken from its variable: WATCHPROXY_LISTEN_ADDR for --listen-addr.
Certificates, CA bundles and revocation lists are reloaded when they change.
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
	maxSendBytes, maxRecvBytes          size
	maxWatches, maxQueued, maxStreams   int
	backlogBudget, watchMemory          size
	dialTimeout, drainTimeout, autoSync time.Duration

	srvDomain, srvName                     string
	insecureDiscovery                      bool
	crlFile, tlsMinVersion                 string
	cipherSuites                           []string
	pingInterval, pingTimeout, pingMinTime time.Duration
	logLevel, logFormat                    string
	enablePprof, version                   bool

	// unknownVariables have our prefix, and no flag.
	unknownVariables []string
}

func (f *flags) flagSet() *pflag.FlagSet {
	set := pflag.NewFlagSet("watchproxy", pflag.ContinueOnError)
	set.SortFlags = false
	set.SetOutput(io.Discard)
	set.StringSliceVar(&f.endpoints, "endpoints", []string{"127.0.0.1:2379"}, "the members of the etcd cluster, as host:port, URLs or unix:///path")
	set.DurationVar(&f.autoSync, "endpoints-auto-sync-interval", 0, "how often to ask etcd for its members, or 0 for never")
	set.StringVar(&f.srvDomain, "discovery-srv", "", "take the members from the SRV records of this domain, in place of --endpoints")
	set.StringVar(&f.srvName, "discovery-srv-name", "", "the suffix of those records' service name")
	set.BoolVar(&f.insecureDiscovery, "insecure-discovery", false, "accept discovered members without TLS, or whose certificates do not name the domain")
	set.StringVar(&f.listenAddr, "listen-addr", "127.0.0.1:23790", "where clients connect, as host:port or unix:///path")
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
	set.StringVar(&f.crlFile, "client-crl-file", "", "refuse the client certificates on this revocation list")
	set.StringVar(&f.tlsMinVersion, "tls-min-version", "TLS1.2", "the oldest TLS that clients may use: TLS1.2 or TLS1.3")
	set.StringSliceVar(&f.cipherSuites, "listen-cipher-suites", nil, "the cipher suites that clients may use with TLS1.2")

	f.maxSendBytes, f.maxRecvBytes, f.backlogBudget, f.watchMemory = 2<<20, math.MaxInt32, 256<<20, serve.DefaultWatchMemory
	set.Var(&f.maxSendBytes, "max-send-bytes", "the largest request to pass on to etcd")
	set.Var(&f.maxRecvBytes, "max-recv-bytes", "the largest response, or event, to take from etcd")
	set.Var(&f.backlogBudget, "backlog-budget", "bytes of events that may wait for clients before their watches are paused")
	set.Var(&f.watchMemory, "watch-memory", "bytes that the watches of all clients may take")
	set.IntVar(&f.maxWatches, "max-watches-per-stream", serve.DefaultMaxWatches, "watches on one stream, past which more are refused")
	set.IntVar(&f.maxQueued, "max-queued-responses", serve.DefaultMaxQueued, "responses that may wait for a client that does not read, past which its stream ends")
	set.IntVar(&f.maxStreams, "max-concurrent-streams", 100_000, "calls and streams on one connection, past which more wait")
	set.DurationVar(&f.dialTimeout, "dial-timeout", 5*time.Second, "how long etcd has to answer at the start, or 0 to serve without waiting for it")
	set.DurationVar(&f.drainTimeout, "drain-timeout", 5*time.Second, "how long calls in flight have to finish after SIGTERM")
	set.DurationVar(&f.pingInterval, "grpc-keepalive-interval", 20*time.Second, "how long a client may be silent before it is pinged, or 0 for no pings")
	set.DurationVar(&f.pingTimeout, "grpc-keepalive-timeout", 20*time.Second, "how long it then has to answer, or 0 for no pings")
	set.DurationVar(&f.pingMinTime, "grpc-keepalive-min-time", time.Second, "the least time that a client must leave between its own pings")

	set.StringVar(&f.logLevel, "log-level", "info", "debug, info, warn or error")
	set.StringVar(&f.logFormat, "log-format", "json", "json or console")
	set.BoolVar(&f.enablePprof, "enable-pprof", false, "serve Go's profiles at /debug/pprof/ on --metrics-addr")
	set.BoolVar(&f.version, "version", false, "print the version and exit")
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
	if f.version {
		return f, nil
	}
	var err error
	if f.unknownVariables, err = readEnvironment(set); err != nil {
		return nil, err
	}
	f.srvDomain = strings.TrimSpace(f.srvDomain)
	if f.srvDomain != "" && set.Changed("endpoints") {
		return nil, errors.New("--discovery-srv and --endpoints both name the members: give only one")
	}
	if f.endpoints, err = parseEndpoints(strings.Join(f.endpoints, ",")); err != nil {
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
		{"backlog-budget", int64(f.backlogBudget), math.MaxInt64},
		{"watch-memory", int64(f.watchMemory), math.MaxInt64},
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
	case min(f.pingInterval, f.pingTimeout, f.pingMinTime) < 0:
		return errors.New("--grpc-keepalive-interval, --grpc-keepalive-timeout and --grpc-keepalive-min-time cannot be negative")
	case f.pingInterval > 0 && f.pingInterval < time.Second:
		return errors.New("--grpc-keepalive-interval must be at least 1s, or 0 for no pings")
	case f.maxRecvBytes < f.maxSendBytes:
		return fmt.Errorf("--max-recv-bytes is below --max-send-bytes (%d), so a value could be written and never read", f.maxSendBytes)
	case slices.Contains(f.sharedPrefixes, ""):
		return errors.New("--shared-prefix is empty, which would bring every write in the cluster: name a prefix")
	case f.enablePprof && f.metricsAddr == "":
		return errors.New("--enable-pprof needs --metrics-addr, where the profiles are served")
	case f.srvDomain == "" && f.srvName != "":
		return errors.New("--discovery-srv-name needs --discovery-srv")
	case strings.ContainsAny(f.srvDomain, ":/@, ") || strings.HasPrefix(f.srvDomain, "_"):
		return errors.New("--discovery-srv takes one bare domain, such as example.com")
	case (f.cert == "") != (f.key == ""):
		return errors.New("--cert and --key go together, and only one was given")
	case (f.certFile == "") != (f.keyFile == ""):
		return errors.New("--cert-file and --key-file go together, and only one was given")
	case f.crlFile != "" && f.trustedCAFile == "":
		return errors.New("--client-crl-file needs --trusted-ca-file, or clients show no certificate to check")
	case f.trustedCAFile != "" && f.certFile == "":
		return errors.New("--trusted-ca-file needs --cert-file and --key-file, as clients can show certificates only over TLS")
	}
	return nil
}
