package main

import (
	"bufio"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

func TestACheckHasTheOutputsAndExitCodesOfTheOtherScenarios(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	check := func(code int, args ...string) *invocation {
		t.Helper()
		return stress(t, code, append(s.args("check", "--password", password), args...)...)
	}
	require.Regexp(t, `(?s)ms  PASS\n.*watches work at 1 endpoint\n$`, check(0).stdout.String())
	require.Contains(t, check(terminal.NoConnection, "--password", "wrong").stdout.String(), "FAIL login")
	require.Contains(t, check(terminal.BadArguments, "--prefix", "/bob/").stdout.String(), "FAIL permission")

	rude, _ := listen(t, hangUp)
	page := filepath.Join(t.TempDir(), "page.html")
	in := check(terminal.Failed, "--endpoints", rude, "--prefix", userPrefix+"<i>\x1b[2J", "-w", "json", "--report", page)
	session := in.session(t)
	require.False(t, session.Passed)
	require.Equal(t, result.Pass, session.Check.Endpoints[0].Verdict)
	require.Equal(t, result.Unreachable, session.Check.Endpoints[1].Cause)
	html, err := os.ReadFile(page)
	require.NoError(t, err)
	require.Contains(t, string(html), rude+" is unreachable")
	for _, text := range []string{in.stdout.String(), in.stderr.String(), string(html)} {
		require.NotContains(t, text, password)
		require.NotContains(t, text, "\x1b")
		require.NotContains(t, text, "<i>")
	}
}

func TestACanaryServesMetricsWhileItsEndpointIsDown(t *testing.T) {
	t.Parallel()
	rude, _ := listen(t, hangUp)
	cmd := self(t, "command", nil, "check", "--endpoints", rude, "--every", "1s", "--metrics-addr", "127.0.0.1:0", "-w", "json")
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	defer func() {
		require.NoError(t, cmd.Process.Kill())
		_ = cmd.Wait()
	}()

	lines := bufio.NewScanner(output)
	require.True(t, lines.Scan())
	url := strings.TrimPrefix(lines.Text(), "Serving ")
	for range 2 {
		require.True(t, lines.Scan())
		require.Contains(t, lines.Text(), `"cause":"unreachable"`)
	}
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	request.Close = true
	resp, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	page, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	require.Contains(t, string(page), `watchstream_check_endpoint_failure{cause="unreachable",endpoint="`+rude+`"} 1`)
}

func TestLoadACheckShowsItselfOnAClusterWithOneBrokenMember(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits five seconds for the broken member")
	}
	t.Parallel()
	found := stress(t, terminal.Failed, "check", "-w", "json").session(t).Check
	require.Equal(t, 2, found.Count(result.Pass))
	require.Equal(t, result.Behind, found.Endpoints[2].Cause)
}
