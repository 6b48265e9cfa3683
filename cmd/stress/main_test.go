package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest"
)

// The test binary is also the command, the command's children, and a separate etcd.
const partVariable = "STRESS_TEST_PART"

const (
	patience = time.Minute
	poll     = 5 * time.Millisecond
)

func TestMain(m *testing.M) {
	switch os.Getenv(partVariable) {
	case "command":
		main()
	case "server":
		if err := serveUntilStdinEnds(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	default:
		goleak.VerifyTestMain(m)
	}
}

func self(t *testing.T, part string, env []string, args ...string) *exec.Cmd {
	t.Helper()
	path, err := os.Executable()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, path, args...)
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "ETCDCTL_") })
	// The race detector would otherwise sleep a second in each process that exits.
	cmd.Env = slices.Concat(inherited, env, []string{partVariable + "=" + part, "GORACE=atexit_sleep_ms=0 halt_on_error=1"})
	return cmd
}

// An invocation is the command, with a temporary folder that it must leave empty.
type invocation struct {
	*exec.Cmd
	temp           string
	stdout, stderr bytes.Buffer
}

func start(t *testing.T, env []string, args ...string) *invocation {
	t.Helper()
	in := &invocation{temp: t.TempDir()}
	in.Cmd = self(t, "command", append(env, "TMPDIR="+in.temp, "TMP="+in.temp), args...)
	in.Stdout, in.Stderr = &in.stdout, &in.stderr
	isolate(in.Cmd)
	require.NoError(t, in.Start())
	return in
}

func (in *invocation) finish(t *testing.T, code int) *invocation {
	t.Helper()
	_ = in.Wait()
	require.Equal(t, code, in.ProcessState.ExitCode(), "stdout: %s\nstderr: %s", &in.stdout, &in.stderr)
	left, err := os.ReadDir(in.temp)
	require.NoError(t, err)
	require.Empty(t, left)
	return in
}

func stress(t *testing.T, code int, args ...string) *invocation {
	t.Helper()
	return start(t, nil, args...).finish(t, code)
}

// session requires stdout to be one JSON object and nothing else.
func (in *invocation) session(t *testing.T) result.Session {
	t.Helper()
	var s result.Session
	require.NoError(t, json.Unmarshal(in.stdout.Bytes(), &s))
	return s
}

// refusal requires one line on stderr that names cause, and nothing on stdout.
func (in *invocation) refusal(t *testing.T, cause string) {
	t.Helper()
	require.Empty(t, in.stdout.String())
	require.Regexp(t, `^stress: [[:print:]]+\n$`, in.stderr.String())
	require.Contains(t, in.stderr.String(), cause)
}

func verdicts(s result.Session) (all []string) {
	for _, run := range s.Runs {
		all = append(all, run.Name()+": "+string(run.Verdict))
	}
	return all
}

// A server is an etcd in another process, with TLS and authentication.
type server struct {
	Endpoint string
	embedtest.TLSFiles
}

const (
	user       = "alice"
	password   = "correct-horse"
	userPrefix = "/alice/"
)

func serveUntilStdinEnds() error {
	cluster, err := embedtest.New(embedtest.WithTLS(), embedtest.WithAuth())
	if err != nil {
		return err
	}
	defer func() { _ = cluster.Close() }()
	if err := cluster.AddUser(context.Background(), user, password, userPrefix); err != nil {
		return err
	}
	if err := json.NewEncoder(os.Stdout).Encode(server{cluster.Member(0).Endpoint(), cluster.TLSFiles()}); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func startServer(t *testing.T) server {
	t.Helper()
	cmd := self(t, "server", nil)
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		require.NoError(t, stdin.Close())
		require.NoError(t, cmd.Wait())
	})
	var s server
	require.NoError(t, json.NewDecoder(stdout).Decode(&s))
	return s
}
