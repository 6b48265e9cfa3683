package driver

import "context"

// job is a function that runs in the background for a goroutine with a select loop.
type job[T any] struct {
	// result is nil unless the job is running. After receiving from it, call finish.
	result chan T
	cancel context.CancelFunc
}

func (j *job[T]) running() bool { return j.result != nil }

func (j *job[T]) start(ctx context.Context, run func(context.Context) T) {
	ctx, j.cancel = context.WithCancel(ctx)
	result := make(chan T)
	j.result = result
	go func() { result <- run(ctx) }()
}

func (j *job[T]) finish() {
	j.cancel()
	j.result = nil
}

// abandon cancels the job if it is running, and returns what it came to.
func (j *job[T]) abandon() (result T) {
	if j.running() {
		j.cancel()
		result = <-j.result
		j.result = nil
	}
	return result
}
