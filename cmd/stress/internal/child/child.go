// Package child runs a part of this program in a process of its own.
//
// A parent writes one JSON value to its child's standard input and keeps the pipe
// open. The end of that pipe, which also comes if the parent is killed, tells the
// child to stop: that works on every system, and keeps secrets out of arguments.
package child

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	roleVariable = "WATCHSTREAM_STRESS_ROLE"
	// grace is how long a child that was told to stop may take to clean up.
	grace = 5 * time.Second
	// maxStderr bounds what is kept of a crash's stack traces.
	maxStderr = 4 << 10
)

// A Process is a running child that sends messages of type Out.
type Process[Out any] struct {
	cmd      *exec.Cmd
	stdin    io.Closer
	messages *json.Decoder
	stderr   head
}

// Start runs this executable in the given role, with more environment variables,
// and sends it input. The child is stopped when ctx ends. The caller calls Wait.
func Start[Out, In any](ctx context.Context, role string, input In, env ...string) (*Process[Out], error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	p := &Process[Out]{cmd: exec.CommandContext(ctx, self)}
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "ETCDCTL_") })
	p.cmd.Env = slices.Concat(inherited, env, []string{roleVariable + "=" + role})
	p.cmd.Stderr = &p.stderr
	stdin, err := p.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	p.stdin, p.messages = stdin, json.NewDecoder(stdout)
	p.cmd.Cancel, p.cmd.WaitDelay = stdin.Close, grace
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	if err := json.NewEncoder(stdin).Encode(input); err != nil {
		return nil, errors.Join(err, p.Wait())
	}
	return p, nil
}

// Receive returns the child's next message, or an error once it has ended.
func (p *Process[Out]) Receive() (Out, error) {
	var message Out
	err := p.messages.Decode(&message)
	return message, err
}

// Kill ends the child with SIGKILL, or what the system has in its place.
func (p *Process[Out]) Kill() error { return p.cmd.Process.Kill() }

// Wait tells the child to stop and waits until it has. The error of a child that
// failed holds the first line that it wrote.
func (p *Process[Out]) Wait() error {
	_ = p.stdin.Close() // it may be closed already
	defer time.AfterFunc(grace, func() { _ = p.Kill() }).Stop()
	err := p.cmd.Wait()
	if line, _, _ := bytes.Cut(bytes.TrimSpace(p.stderr), []byte("\n")); err != nil && len(line) > 0 {
		return fmt.Errorf("%w: %s", err, line)
	}
	return err
}

// head keeps the beginning of what is written to it.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), maxStderr-len(*h))]...)
	return len(p), nil
}

// Role is the role that this process was started in, or "" if it is no child.
func Role() string { return os.Getenv(roleVariable) }

// Serve is the main function of a child. It calls work with the parent's input
// and a context that ends when the parent says so or dies. It returns when work
// does, or else soon after that context has ended. Calls of send must not overlap.
func Serve[In, Out any](work func(ctx context.Context, input In, send func(Out)) error) error {
	// A terminal signals the whole process group. Only the parent reacts, so that
	// everything ends in one order, and a child outlives a broken pipe to clean up.
	signal.Ignore(os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)

	var input In
	if err := json.NewDecoder(os.Stdin).Decode(&input); err != nil {
		return fmt.Errorf("%s is set, but no parent sent a task: %w", roleVariable, err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	done := make(chan error, 2)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel()
		time.Sleep(grace)
		done <- errors.New("did not stop in time")
	}()
	go func() {
		out := json.NewEncoder(os.Stdout)
		// A send fails only if the parent is gone, which ends ctx.
		done <- work(ctx, input, func(message Out) { _ = out.Encode(message) })
	}()
	return <-done
}
