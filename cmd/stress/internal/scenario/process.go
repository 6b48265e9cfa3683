package scenario

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/child"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
)

const (
	runRole    = "run"
	victimRole = "victim"
)

// A Spec is all that one run needs to know.
type Spec struct {
	Scenario   string
	Client     result.Client
	Transport  result.Transport
	Parameters result.Parameters
	// Target is nil for an embedded server.
	Target *target.Config
	// Lease is attached to every write.
	Lease clientv3.LeaseID
}

// A task is what a run's process is given.
type task struct {
	Spec
	// Folder is the process's temporary folder. Parent and child both remove it, so
	// that it goes even if one of them is killed.
	Folder string
}

// A message is what a run's process sends: progress, and last of all the result.
type message struct {
	Progress result.Progress
	Result   *result.Run
}

// Run runs spec in a process of its own, and returns when that process and its
// files are gone. A run that could not be completed has the verdict Error.
func Run(ctx context.Context, spec Spec, progress func(result.Progress)) result.Run {
	run, err := supervise(ctx, spec, progress)
	if err != nil {
		return result.Run{Client: spec.Client, Transport: spec.Transport, Verdict: result.Error, Reason: notCompleted(err)}
	}
	return run
}

func notCompleted(err error) string { return fmt.Sprintf("The run could not be completed: %v.", err) }

func supervise(ctx context.Context, spec Spec, progress func(result.Progress)) (_ result.Run, err error) {
	folder, err := os.MkdirTemp("", "watchstream-stress-")
	if err != nil {
		return result.Run{}, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(folder)) }()

	// Unix reads the first variable and Windows the second.
	process, err := child.Start[message](ctx, runRole, task{spec, folder}, "TMPDIR="+folder, "TMP="+folder)
	if err != nil {
		return result.Run{}, err
	}
	for {
		m, err := process.Receive()
		if err != nil {
			return result.Run{}, fmt.Errorf("its process ended without a result (%w)", cmp.Or(process.Wait(), err))
		}
		if m.Result != nil {
			// How the process ends no longer matters: a hung client may make it untidy.
			_ = process.Wait()
			return *m.Result, nil
		}
		progress(m.Progress)
	}
}

// ServeChild plays this process's part, and reports true, if a run started it.
// The program must call it first of all, and exit if it did.
func ServeChild() (served bool, err error) {
	switch child.Role() {
	case runRole:
		var folder atomic.Pointer[string]
		err := child.Serve(func(ctx context.Context, t task, send func(message)) error {
			folder.Store(&t.Folder)
			return execute(ctx, t.Spec, send)
		})
		if f := folder.Load(); f != nil {
			err = errors.Join(err, os.RemoveAll(*f))
		}
		return true, err
	case victimRole:
		return true, child.Serve(holdWatches)
	default:
		return false, nil
	}
}

func execute(ctx context.Context, spec Spec, send func(message)) error {
	s, err := named(spec.Scenario)
	if err != nil {
		return err
	}
	r := newRig(ctx, spec, func(p result.Progress) { send(message{Progress: p}) })
	defer r.dismantle()
	run := r.conduct(s)
	send(message{Result: &run})
	return nil
}
