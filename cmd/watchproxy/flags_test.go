package main

import (
	"bufio"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

// mute returns an address that is taken, and where nothing ever answers.
func mute(t *testing.T) string {
	l, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l.Addr().String()
}

func TestBadArgumentsAreNamed(t *testing.T) {
	t.Parallel()
	taken := mute(t)
	for line, want := range map[string]string{
		"--password=secret":                       "unknown flag --password",
		"-endpoints=secret":                       "two dashes",
		"secret":                                  "stray argument",
		"--listen-addr":                           "--listen-addr needs a value",
		"--endpoints=":                            "--endpoints: the list is empty",
		"--endpoints=etcd":                        "is not host:port",
		"--endpoints=user:secret@" + taken:        "cannot hold credentials",
		"--max-send-bytes=secret":                 "--max-send-bytes takes a whole number",
		"--max-send-bytes=-1":                     "--max-send-bytes is -1",
		"--max-recv-bytes=1000":                   "below --max-send-bytes",
		"--backlog-budget=0":                      "--backlog-budget is 0",
		"--max-watches-per-stream=0":              "--max-watches-per-stream is 0",
		"--drain-timeout=-1s":                     "cannot be negative",
		"--dial-timeout=5":                        "--dial-timeout takes a duration",
		"--shared-prefix=":                        "--shared-prefix is empty",
		"--listen-addr=23790":                     `--listen-addr: "23790" is not host:port`,
		"--listen-addr=":                          "is not host:port",
		"--listen-addr=https://" + anyPort:        "--listen-addr is served as http",
		"--listen-addr=" + taken:                  "address already in use",
		"--metrics-addr=" + taken:                 "--metrics-addr: listen",
		"--advertise-client-url=proxy":            "--advertise-client-url",
		"--advertise-client-url=http://":          "--advertise-client-url",
		"--advertise-client-url=http://u:secret@": "--advertise-client-url",
		"--cacert=missing.pem":                    "--cacert: open missing.pem",
		"--cacert=main.go":                        "holds no PEM certificate",
		"--cert=main.go":                          "--cert and --key go together",
		"--key-file=main.go":                      "--cert-file and --key-file go together",
		"--cert-file=main.go --key-file=main.go":  "--cert-file and --key-file: tls:",
		"--trusted-ca-file=main.go":               "needs --cert-file",
		"--backlog-budget=1,5GiB":                 "a size such as 64MiB",
		"--log-level=secret":                      "--log-level takes debug, info",
		"--log-format=secret":                     "--log-format takes json or console",
		"--enable-pprof":                          "needs --metrics-addr",
		"--grpc-keepalive-interval=5ms":           "at least 1s",
		"--tls-min-version=1.3":                   "takes TLS1.2 or TLS1.3",
		"--tls-min-version=tls1.3":                "need --cert-file",
		"--listen-cipher-suites=AES128-SHA":       `cipher suite "AES128-SHA"`,
		"--client-crl-file=main.go":               "needs --trusted-ca-file",
		"--discovery-srv=plain.test":              "give only one",
		"--endpoints=/run/etcd.sock":              "unix:///path",
		"--endpoints=unix://a," + taken:           "mixes schemes",
		"--listen-addr=unix://main.go":            "address already in use",
		"--cacert=\x1b[2J":                        `\x1b[2J`,
	} {
		args := []string{"--listen-addr", anyPort}
		if !strings.HasPrefix(line, "--endpoints") {
			args = append(args, "--endpoints", taken)
		}
		said := refusal(t, terminal.BadArguments, append(args, strings.Fields(line)...)...)
		require.Contains(t, said, want)
		require.NotContains(t, said, "secret")
	}
}

func TestSizesAreReadAsPeopleWriteThem(t *testing.T) {
	for want, texts := range map[size][]string{
		256:           {"256", "0x100"},
		1000:          {"1_000"},
		64 << 20:      {"64MiB", "64Mi", " 64 mib\r"},
		1_500_000_000: {"1.5GB"},
	} {
		for _, text := range texts {
			var got size
			require.NoError(t, got.Set(text))
			require.Equal(t, want, got, text)
		}
	}
	for _, text := range []string{"", "1,5GiB", "1.000", "MiB", "-1MiB", "64 bits", "9EiB", "99999999999999999999"} {
		require.Error(t, new(size).Set(text), text)
	}
}

func TestVariablesStandInForFlags(t *testing.T) {
	t.Setenv("WATCHPROXY_ENDPOINTS", "a:1, b:2\r")
	t.Setenv("WATCHPROXY_BACKLOG_BUDGET", "64MiB")
	t.Setenv("WATCHPROXY_LOG_LEVEL", "debug")
	t.Setenv("WATCHPROXY_VERSION", "1.2.3")
	t.Setenv("WATCHPROXY_TRUSTED_CA", "ca.pem")
	f, err := parseFlags([]string{"--log-level=warn"})
	require.NoError(t, err)
	require.Equal(t, []string{"a:1", "b:2"}, f.endpoints)
	require.Equal(t, size(64<<20), f.backlogBudget)
	require.Equal(t, "warn", f.logLevel)
	require.Equal(t, []string{"WATCHPROXY_TRUSTED_CA"}, f.unknownVariables)

	t.Setenv("WATCHPROXY_DIAL_TIMEOUT", "secret")
	_, err = parseFlags(nil)
	require.EqualError(t, err, "WATCHPROXY_DIAL_TIMEOUT: --dial-timeout takes a duration such as 5s")
}

func TestTheVersionIsPrinted(t *testing.T) {
	out, err := command(t, "--version").Output()
	require.NoError(t, err)
	require.Regexp(t, `^watchproxy \S+, etcd client 3\.`, string(out))
}

func TestTheLogHasTheLevelAndFormatAskedFor(t *testing.T) {
	t.Parallel()
	cmd := command(t, "--listen-addr", anyPort, "--endpoints", mute(t), "--dial-timeout=0", "--log-format=console")
	cmd.Env = append(cmd.Env, "WATCHPROXY_TYPO=secret")
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	defer cmd.Wait()         //nolint:errcheck // it reports the kill
	defer cmd.Process.Kill() //nolint:errcheck // it is ours, and still runs
	line, err := bufio.NewReader(stderr).ReadString('\n')
	require.NoError(t, err)
	require.Contains(t, line, "\twarn\tignoring variables that match no flag\t{\"names\": [\"WATCHPROXY_TYPO\"]}")

	logger, err := (&flags{logLevel: "WARN", logFormat: "json"}).newLogger()
	require.NoError(t, err)
	require.Equal(t, zap.WarnLevel, logger.Level())
}

func TestTheProxyWillNotBeItsOwnEndpoint(t *testing.T) {
	for own, want := range map[string]bool{"127.0.0.1:1": true, "0.0.0.0:1": true, "[::]:1": true, "127.0.0.2:1": false, "127.0.0.1:2": false} {
		addr, err := net.ResolveTCPAddr("tcp", own)
		require.NoError(t, err)
		require.Equal(t, want, (&flags{endpoints: []string{"http://localhost:1"}}).isOwnEndpoint(addr), own)
	}
}

func TestAnEtcdThatDoesNotAnswerIsReported(t *testing.T) {
	t.Parallel()
	endpoint := mute(t)
	require.Contains(t, refusal(t, terminal.NoConnection, "--listen-addr", anyPort, "--endpoints", endpoint, "--dial-timeout=200ms"), "cannot connect to "+endpoint)
}

func TestHelpListsTheFlagsOfGRPCProxy(t *testing.T) {
	out, err := command(t, "--help").Output()
	require.NoError(t, err)
	for _, flag := range strings.Fields("endpoints listen-addr advertise-client-url metrics-addr cacert cert key cert-file key-file trusted-ca-file max-send-bytes max-recv-bytes") {
		require.Contains(t, string(out), "  --"+flag+" ")
	}
	require.Contains(t, string(out), `(default "127.0.0.1:23790")`)
}
