package main

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

const (
	// With this variable set, the test binary is the command.
	commandVariable = "RUN_AS_WATCHPROXY"
	patience        = time.Minute
	anyPort         = "127.0.0.1:0"
	pollInterval    = 50 * time.Millisecond
)

func TestMain(m *testing.M) {
	if os.Getenv(commandVariable) != "" {
		stubDNS()
		main()
	}
	goleak.VerifyTestMain(m)
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func command(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	path, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(bounded(t), path, args...)
	// The race detector would otherwise sleep a second in each process that exits.
	cmd.Env = append(os.Environ(), commandVariable+"=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	return cmd
}

// running is the command, once it serves.
type running struct {
	*exec.Cmd
	Listen  string `json:"listen-addr"`
	Metrics string `json:"metrics-addr"`
	log     chan string
}

func start(t *testing.T, args ...string) *running {
	t.Helper()
	return launch(t, command(t, append([]string{"--listen-addr", anyPort, "--metrics-addr", "http://" + anyPort}, args...)...))
}

func launch(t *testing.T, cmd *exec.Cmd) *running {
	t.Helper()
	r := &running{Cmd: cmd, log: make(chan string, 1)}
	stderr, err := r.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, r.Start())
	t.Cleanup(func() {
		if r.ProcessState == nil {
			_ = r.Process.Kill()
			r.finish()
		}
	})
	var seen string
	lines := bufio.NewReader(stderr)
	for err == nil && r.Listen == "" {
		var line string
		line, err = lines.ReadString('\n')
		seen += line
		_ = json.Unmarshal([]byte(line), r) // it may be an error, in plain text
	}
	go func() {
		rest, _ := io.ReadAll(lines)
		r.log <- seen + string(rest)
	}()
	require.NoError(t, err, seen)
	return r
}

// finish returns the exit code and all that was logged.
func (r *running) finish() (int, string) {
	log := <-r.log
	_ = r.Wait() // the code says the same
	return r.ProcessState.ExitCode(), log
}

// kill returns all that was logged.
func (r *running) kill(t *testing.T) string {
	require.NoError(t, r.Process.Kill())
	_, log := r.finish()
	return log
}

func (r *running) get(t *testing.T, path string) (int, string) {
	t.Helper()
	web := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}
	resp, err := web.Get("http://" + r.Metrics + path)
	require.NoError(t, err)
	defer resp.Body.Close() //nolint:errcheck // it has been read
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(body)
}

// refusal runs the command, which must end with that code and, after its log, one line of error.
func refusal(t *testing.T, code int, args ...string) string {
	t.Helper()
	cmd := command(t, args...)
	out, _ := cmd.CombinedOutput()
	require.Equal(t, code, cmd.ProcessState.ExitCode(), "%q: %s", args, out)
	require.Regexp(t, `^(\{.*\}\n)*watchproxy: .*\n$`, string(out))
	return string(out)
}
