//go:build interop

package main

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// startPatience allows for a machine that runs other tests too.
const startPatience = 3 * time.Minute

// freeAddresses are on a loopback address of their own, where no other test takes a port before the
// server does.
func freeAddresses(t testing.TB, n int) []string {
	host := fmt.Sprintf("127.%d.%d.%d:0", 1+rand.N(250), rand.N(250), 1+rand.N(250))
	var addresses []string
	for range n {
		l, err := net.Listen("tcp", host)
		require.NoError(t, err)
		defer l.Close() //nolint:errcheck // it has only held the port
		addresses = append(addresses, l.Addr().String())
	}
	return addresses
}

// spawn runs a server until the test ends, and shows the end of its log if that has failed.
func spawn(t testing.TB, path string, args ...string) *exec.Cmd {
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	cmd := exec.Command(path, args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{commandVariable + "=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1"}, log, log
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // it may have ended
		_ = cmd.Wait()
		_ = log.Close()
		if text, err := os.ReadFile(log.Name()); err == nil && t.Failed() {
			t.Logf("%s:\n%s", filepath.Base(path), text[max(0, len(text)-3000):])
		}
	})
	return cmd
}

func spawnProxy(t testing.TB, address string, members []member) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	return spawn(t, self, "--listen-addr", address, "--endpoints", endpointsOf(members), "--dial-timeout=0")
}

// member is etcd in a process of its own, so that it can be stopped with a signal.
type member struct {
	*exec.Cmd
	address string
}

// startMembers takes two addresses for each member, and returns once all are healthy.
func startMembers(t testing.TB, addresses []string) []member {
	clients, peers := addresses[:len(addresses)/2], addresses[len(addresses)/2:]
	var cluster []string
	for i, peer := range peers {
		cluster = append(cluster, fmt.Sprintf("m%d=http://%s", i, peer))
	}
	var members []member
	for i, address := range clients {
		client, peer := "http://"+address, "http://"+peers[i]
		members = append(members, member{address: address, Cmd: spawn(t, installed(t, "etcd-3.5"),
			"--name", fmt.Sprint("m", i), "--data-dir", t.TempDir(), "--unsafe-no-fsync", "--initial-cluster", strings.Join(cluster, ","),
			"--listen-client-urls", client, "--advertise-client-urls", client, "--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer)})
	}
	for _, m := range members {
		require.Eventually(t, func() bool { return m.shows(t.Context(), "/health", `"true"`) }, startPatience, pollInterval)
	}
	return members
}

// shows reports whether one of the member's pages has the text.
func (m member) shows(ctx context.Context, path, text string) bool {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+m.address+path, nil)
	if err != nil {
		return false
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return false
	}
	defer response.Body.Close() //nolint:errcheck // it has been read
	page, err := io.ReadAll(response.Body)
	return err == nil && strings.Contains(string(page), text)
}

func endpointsOf(members []member) string {
	var endpoints []string
	for _, m := range members {
		endpoints = append(endpoints, "http://"+m.address)
	}
	return strings.Join(endpoints, ",")
}
