package scenario

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest/history"
)

// lastChance is how long the watches of a failed run get to deliver what they owe.
const lastChance = 200 * time.Millisecond

// conduct runs s to its verdict.
func (r *rig) conduct(s Scenario) result.Run {
	err := r.assemble(s)
	if err == nil {
		err = s.run(r)
	}
	if err == nil {
		err = r.finish()
	}
	r.abort(err) // stops every loop, if the scenario was cut short
	h, hung := errors.AsType[*hang](err)
	f, failed := errors.AsType[fault](err)
	r.record.fill(&r.run, h)
	if (hung || failed) && !r.closing.Load() {
		r.writeOff()
	}

	switch violations := strings.TrimSpace(strings.Join(append(r.breaches, r.tally()), " ")); {
	case hung:
		r.run.Verdict, r.run.Goroutines = result.Hung, h.goroutines
		r.run.Reason = fmt.Sprintf("For %v no watch delivered or opened, while the server went on taking writes.", r.run.Delivery.Waiting)
	case failed:
		r.run.Verdict, r.run.Reason = result.Fail, strings.TrimSpace(string(f)+" "+violations)
	case err != nil:
		r.run.Verdict, r.run.Reason = result.Error, notCompleted(err)
	case violations != "":
		r.run.Verdict, r.run.Reason = result.Fail, violations
	default:
		r.run.Verdict = result.Pass
	}
	return r.run
}

// finish stops the load, and requires all events to have come and nothing to be left.
func (r *rig) finish() error {
	// The writers go last: without them a hang could not be told from a slow server.
	if err := r.probes.dismiss("A new watch never delivered, while others did."); err != nil {
		return err
	}
	r.writers.stop()
	for r.writers.running.Load() > 0 { // each write has a deadline of its own
		if err := sleep(r.ctx, awaitInterval); err != nil {
			return err
		}
	}
	if err := r.awaitDelivery(); err != nil {
		return err
	}
	if _, err := r.awaitCount(r.wanted()); err != nil {
		return err
	}

	r.closing.Store(true)
	closed := r.record.now()
	if err := r.call("The Watcher would not close.", r.closeSubject); err != nil {
		r.run.Goroutines = watchGoroutines()
		return err
	}
	if err := r.timeCleaning(closed, 0); err != nil {
		return err
	}
	return r.await("counting goroutines", func() (n int) {
		r.run.Goroutines = watchGoroutines()
		for _, g := range r.run.Goroutines {
			n += g.Count
		}
		return n
	}, func(n int) string {
		return result.Count(n, "goroutine", "goroutines") + " outlived the Watcher."
	})
}

// wanted is the number of watches that the run has not cancelled, but for a probe.
func (r *rig) wanted() int { return 1 + r.kept }

// awaitDelivery has the history wait for as long as events keep coming.
func (r *rig) awaitDelivery() error {
	if err := r.syncHistory(); err != nil {
		return err
	}
	ctx, giveUp := context.WithCancel(r.ctx)
	defer giveUp()
	var waited atomic.Bool
	var waitErr error
	go func() {
		waitErr = r.history.Wait(ctx)
		waited.Store(true)
	}()
	// What is left cannot be counted, but it falls with every delivery.
	const plenty = 1 << 30
	from := r.signs.Load()
	err := r.await("checking events", func() int {
		if waited.Load() {
			return 0
		}
		return plenty - int(r.signs.Load()-from)
	}, func(int) string { return "Some watches fell silent." })
	if err != nil {
		return err
	}
	if _, violated := errors.AsType[history.Violation](waitErr); violated {
		return nil // tally reports it
	}
	return waitErr
}

func (r *rig) syncHistory() error {
	ctx, cancel := context.WithTimeout(r.life, r.timeout)
	defer cancel()
	return r.history.Sync(ctx)
}

// writeOff has the history count as lost what a failed run has not delivered.
func (r *rig) writeOff() {
	if r.undelivered != nil {
		r.run.Lost = r.undelivered()
		return
	}
	began := time.Now()
	if r.syncHistory() != nil {
		return
	}
	// The wait begins with another read, and a write may still be on its way.
	ctx, cancel := context.WithTimeout(r.life, lastChance+4*time.Since(began))
	defer cancel()
	_ = r.history.Wait(ctx) // tally reports what it finds
}

// tally counts the events, and returns a sentence on the guarantees that were broken.
func (r *rig) tally() string {
	if r.history == nil {
		return ""
	}
	report := r.history.Report()
	r.run.Delivered, r.run.Lost = report.Events, max(r.run.Lost, report.Counts[history.Lost])
	// An event from before its watch began is one that the caller has seen already.
	r.run.Repeated = report.Counts[history.Repeated] + report.Counts[history.Early]
	if len(report.Violations) == 0 {
		return ""
	}
	var counts []string
	for _, kind := range slices.Sorted(maps.Keys(report.Counts)) {
		counts = append(counts, fmt.Sprintf("%s %v", result.Number(report.Counts[kind]), kind))
	}
	first := report.Violations[0]
	return fmt.Sprintf("Events broke etcd's guarantees (%s), first on %s.",
		strings.Join(counts, ", "), strings.TrimPrefix(first.Error(), first.Kind.String()+": "))
}
