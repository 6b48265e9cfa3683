package history

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// examplesPerKind bounds the violations that are kept in full. All are counted.
const examplesPerKind = 10

// A Kind is a way for a watch to be wrong.
type Kind int

// The kinds of violation.
const (
	Lost          Kind = iota + 1 // an event was skipped, or had not come when Wait ended
	Repeated                      // an event came twice
	Reordered                     // an event came after one of a later revision
	Split                         // a response held only part of a revision
	Early                         // an event is from before the watch's start
	FalseProgress                 // progress ran ahead of events or of the store, or went back
	Unwanted                      // an event is outside the watch's range or filters
	Phantom                       // an event matches no write
	Altered                       // an event has another type or value than its write
	WrongPrevKV                   // an event's previous value is missing, wrong or was not asked for
)

var kindNames = [...]string{
	Lost: "lost", Repeated: "repeated", Reordered: "reordered", Split: "split", Early: "early",
	FalseProgress: "false progress", Unwanted: "unwanted", Phantom: "phantom", Altered: "altered",
	WrongPrevKV: "wrong previous value",
}

// String returns the kind's name in lower case.
func (k Kind) String() string {
	if k < Lost || int(k) >= len(kindNames) {
		return fmt.Sprintf("Kind(%d)", int(k))
	}
	return kindNames[k]
}

// A Violation is one broken guarantee on one watch.
type Violation struct {
	Kind     Kind
	Watch    int    // the watch's number, from 1 in the order of opening
	Key      string // empty for a progress notice
	Revision int64

	detail string
}

// Error describes the violation. It quotes keys and holds no value.
func (v Violation) Error() string { return v.Kind.String() + ": " + v.detail }

// A Report is what a history has found.
type Report struct {
	Watches int // opened
	Events  int // delivered

	// Unverified events could not be compared with a write: they were outside the
	// prefix, older than the history, or at a revision that nothing could explain.
	Unverified int

	// Counts has the number of violations of each kind that occurred. An event
	// that comes late after all is taken off Lost.
	Counts map[Kind]int

	// Violations holds the first ten of each kind.
	Violations []Violation
}

// Err returns nil for a clean run. Otherwise it gives the counts, and wraps the
// violations for errors.As.
func (r Report) Err() error {
	var counts []string
	for k := range Kind(len(kindNames)) {
		if n := r.Counts[k]; n > 0 {
			counts = append(counts, fmt.Sprintf("%d %v", n, k))
		}
	}
	if len(counts) == 0 {
		return nil
	}
	errs := []error{errors.New("history: violations: " + strings.Join(counts, ", "))}
	for _, v := range r.Violations {
		errs = append(errs, v)
	}
	return errors.Join(errs...)
}

type tally struct {
	watches, events, unverified int

	counts   [len(kindNames)]int
	examples [len(kindNames)][]Violation
}

func (w *Watch) violate(kind Kind, c change, what string) {
	t := &w.history.tally
	t.counts[kind]++
	if len(t.examples[kind]) == examplesPerKind {
		return
	}
	subject := fmt.Sprintf("the put of %q at revision %d", c.key, c.rev)
	switch {
	case c.key == "" && kind == FalseProgress:
		subject = fmt.Sprintf("progress to revision %d", c.rev)
	case c.key == "":
		subject = "an event"
	case c.deleted:
		subject = fmt.Sprintf("the delete of %q at revision %d", c.key, c.rev)
	}
	detail := fmt.Sprintf("%v: %s %s", w, subject, what)
	t.examples[kind] = append(t.examples[kind], Violation{kind, w.number, c.key, c.rev, detail})
}

func (t *tally) retractLoss(watch int, id eventID) {
	t.counts[Lost]--
	t.examples[Lost] = slices.DeleteFunc(t.examples[Lost], func(v Violation) bool {
		return v.Watch == watch && id == eventID{v.Key, v.Revision}
	})
}

func (t *tally) report() Report {
	r := Report{
		Watches: t.watches, Events: t.events, Unverified: t.unverified,
		Counts: map[Kind]int{}, Violations: slices.Concat(t.examples[:]...),
	}
	for k, n := range t.counts {
		if n > 0 {
			r.Counts[Kind(k)] = n
		}
	}
	return r
}
