package embedtest

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// closeTimeout bounds the wait for a client, whose Watcher may be anybody's.
const closeTimeout = 3 * time.Second

var errClosed = errors.New("the cluster is closed")

// A resource is something handed to a caller, who may or may not close it.
type resource struct {
	name   string
	close  func()
	closed func() bool
}

// resources closes whatever the callers have not.
type resources struct {
	mu     sync.Mutex
	open   []resource
	closed bool
}

// add takes charge of r, or closes it at once if it comes too late.
func (rs *resources) add(r resource) error {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.closed {
		r.close()
		return errClosed
	}
	// Forgetting here keeps a long run's memory flat.
	rs.open = append(slices.DeleteFunc(rs.open, func(r resource) bool { return r.closed() }), r)
	return nil
}

func (rs *resources) close() error {
	rs.mu.Lock()
	open := rs.open
	rs.open, rs.closed = nil, true
	rs.mu.Unlock()
	return closeAll(open...)
}

// closeAll closes resources side by side, and names those that it gave up on.
func closeAll(open ...resource) error {
	done := make([]chan struct{}, len(open))
	for i, r := range open {
		done[i] = make(chan struct{})
		go func() {
			defer close(done[i])
			r.close()
		}()
	}
	deadline := time.Now().Add(closeTimeout)
	var errs []error
	for i, r := range open {
		select {
		case <-done[i]:
		case <-time.After(max(time.Until(deadline), pollInterval)):
			errs = append(errs, fmt.Errorf("%s did not close within %v", r.name, closeTimeout))
		}
	}
	return errors.Join(errs...)
}
