package main

import (
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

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
