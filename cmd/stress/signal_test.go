//go:build unix

package main

import (
	"bytes"
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

// isolate gives the command and all its descendants a process group, as a shell does.
func isolate(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} }

func (in *invocation) pressCtrlC(t *testing.T) {
	t.Helper()
	require.NoError(t, syscall.Kill(-in.Process.Pid, syscall.SIGINT))
}

// family returns the /proc folders of the living processes in the command's group.
func (in *invocation) family() (folders []string) {
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, stat := range stats {
		text, _ := os.ReadFile(stat)
		fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:]))
		if len(fields) > 2 && fields[0] != "Z" && fields[2] == strconv.Itoa(in.Process.Pid) {
			folders = append(folders, filepath.Dir(stat))
		}
	}
	return folders
}

func (in *invocation) awaitFamily(t *testing.T, size int) {
	t.Helper()
	require.Eventually(t, func() bool { return len(in.family()) == size }, patience, poll)
}

func needProc(t *testing.T) {
	t.Helper()
	if _, err := os.Stat("/proc/self/stat"); err != nil {
		t.Skip("no /proc to list processes in")
	}
}

func TestCtrlCLeavesNoProcessOrFolder(t *testing.T) {
	t.Parallel()
	needProc(t)
	in := start(t, nil, "kill", "--watches", "20000")
	in.awaitFamily(t, 3) // the command, the run and its victim
	in.pressCtrlC(t)
	in.finish(t, terminal.Interrupted).refusal(t, "interrupted")
	require.Empty(t, in.family())
}

func TestChildrenDoNotOutliveAKilledParent(t *testing.T) {
	t.Parallel()
	needProc(t)
	in := start(t, nil, "kill", "--watches", "20000")
	in.awaitFamily(t, 3)
	require.NoError(t, in.Process.Kill())
	in.awaitFamily(t, 0)
	in.finish(t, -1)
}

func TestARunThatIsKilledIsAnErrorAndLeavesNoFolder(t *testing.T) {
	t.Parallel()
	needProc(t)
	in := start(t, nil, "churn", "--watches", "5", "--duration", "1h", "--client", "watchstream", "--transport", "tcp")
	require.Eventually(t, func() bool {
		data, _ := filepath.Glob(filepath.Join(in.temp, "*", "embedtest-*"))
		return len(data) > 0
	}, patience, poll)
	for _, folder := range in.family() {
		if pid, _ := strconv.Atoi(filepath.Base(folder)); pid != in.Process.Pid {
			require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		}
	}
	require.Contains(t, in.finish(t, terminal.Failed).stdout.String(), "ended without a result (signal: killed)")
}

// A stalledLogin is a cluster that takes connections but answers no login.
type stalledLogin struct {
	pb.UnimplementedAuthServer
	asked context.CancelFunc
}

func (s *stalledLogin) Authenticate(ctx context.Context, _ *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	s.asked()
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestCtrlCEndsALoginThatGetsNoAnswer(t *testing.T) {
	t.Parallel()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	waiting, asked := context.WithTimeout(t.Context(), patience)
	defer asked()
	cluster := grpc.NewServer()
	pb.RegisterAuthServer(cluster, &stalledLogin{asked: asked})
	go func() { _ = cluster.Serve(l) }()
	defer cluster.Stop()

	in := start(t, nil, "--endpoints", l.Addr().String(), "--user", user+":"+password, "--dial-timeout", "1h")
	<-waiting.Done()
	in.pressCtrlC(t)
	in.finish(t, terminal.Interrupted).refusal(t, "interrupted")
}

func TestCtrlCOnARealClusterRemovesOnlyTheSessionsKeys(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	root := s.root(t)
	in := start(t, []string{"ETCDCTL_PASSWORD=" + password}, s.args("churn", "--watches", "20", "--duration", "1h")...)
	require.Eventually(t, func() bool { return len(keys(t, root)) > 5 }, patience, poll)

	for _, folder := range in.family() {
		if filepath.Base(folder) == strconv.Itoa(in.Process.Pid) {
			continue
		}
		for _, name := range []string{"cmdline", "environ"} {
			text, err := os.ReadFile(filepath.Join(folder, name))
			require.NoError(t, err)
			require.False(t, bytes.Contains(text, []byte(password)), "the password is in a child's %s", name)
		}
	}
	start(t, nil, s.args("--password", password)...).finish(t, terminal.BadArguments).refusal(t, "already holds keys")
	_, err := root.Put(t.Context(), userPrefix+"somebody-else's", "")
	require.NoError(t, err)

	in.pressCtrlC(t)
	in.finish(t, terminal.Interrupted)
	require.Equal(t, []string{userPrefix + "somebody-else's"}, keys(t, root))
}
