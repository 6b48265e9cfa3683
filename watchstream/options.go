package watchstream

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
)

const (
	defaultBacklogBudget = 256 << 20
	defaultStallTimeout  = 2 * time.Second
	defaultCursorRefresh = 5 * time.Second

	// minInterval catches a caller who writes 5 for 5*time.Second.
	minInterval = 50 * time.Millisecond
)

// Option configures a [Watcher]. None is required.
type Option func(*settings) error

type settings struct {
	logger                      *zap.Logger // nil for the client's
	backlogBudget               int64
	stallTimeout, cursorRefresh time.Duration
	// sharedPrefixes is in order of length.
	sharedPrefixes []string
	share          bool
	checkpoints    bool
	standby        bool
	onStateChange  func(report.Change)
}

func newSettings(opts []Option) (settings, error) {
	s := settings{
		backlogBudget: defaultBacklogBudget,
		stallTimeout:  defaultStallTimeout,
		cursorRefresh: defaultCursorRefresh,
		share:         true,
	}
	for _, opt := range opts {
		if opt == nil {
			return s, errors.New("watchstream: an option is nil: leave it out")
		}
		if err := opt(&s); err != nil {
			return s, err
		}
	}
	if s.checkpoints && s.cursorRefresh == 0 {
		return s, errors.New("watchstream: WithCheckpoints needs the refresh that WithCursorRefresh(0) turns off: leave one of them out")
	}
	if s.standby && s.stallTimeout == 0 {
		return s, errors.New("watchstream: WithStandby needs the checks that WithStallTimeout(0) turns off: leave one of them out")
	}
	return s, clientcompat.Supported()
}

func (s *settings) failover() failover.Config {
	return failover.Config{StallTimeout: s.stallTimeout, Logger: s.logger}
}

// WithLogger logs to logger in place of the client's. Keys and addresses are logged,
// values and credentials never.
func WithLogger(logger *zap.Logger) Option {
	return func(s *settings) error {
		if logger == nil {
			return errors.New("watchstream: WithLogger(nil): pass zap.NewNop() to log nothing")
		}
		s.logger = logger
		return nil
	}
}

// WithBacklogBudget sets how many bytes of unread responses all watches together may
// hold before the largest backlogs are paused. The default is 256 MiB. Zero lifts the
// limit, so that backlogs grow without bound, as they do in the stock client.
func WithBacklogBudget(bytes int64) Option {
	return func(s *settings) error {
		if bytes < 0 {
			return fmt.Errorf("watchstream: WithBacklogBudget(%d): pass a number of bytes, or 0 for no limit", bytes)
		}
		s.backlogBudget = bytes
		return nil
	}
}

// WithStallTimeout sets how long a member may be silent, or behind the others, before watches leave it
// for a better one. The time of three round trips is added. With the default of 2 s, they have moved
// within 5 s of the fault. The time between health checks scales with it.
//
// Zero turns off the checks for dead links, partitions and rollbacks.
func WithStallTimeout(d time.Duration) Option {
	return func(s *settings) error {
		s.stallTimeout = d
		return checkInterval("WithStallTimeout", d)
	}
}

// WithCursorRefresh sets how often idle watches learn the store's revision. After a reconnect they
// resume from there, and not from their last event, which may have been compacted. The default is 5 s.
// Zero turns it off.
func WithCursorRefresh(d time.Duration) Option {
	return func(s *settings) error {
		s.cursorRefresh = d
		return checkInterval("WithCursorRefresh", d)
	}
}

// WithStandby keeps every watch open on two members, and delivers each event from whichever has it first.
// A fault of one member then delays no event, where otherwise it takes a few seconds to move.
//
// It doubles the watchers on etcd and the bytes received. With one member it does nothing. It needs the
// checks that [WithStallTimeout] sets the pace of, and so has no effect on [NewFromWatchClient].
func WithStandby() Option {
	return func(s *settings) error {
		s.standby = true
		return nil
	}
}

// WithCheckpoints gives every watch that has clientv3.WithProgressNotify a progress notice
// every 5 s, where etcd by default sends one every 10 minutes. A consumer that saves the
// revision of each can resume from there after a restart, even if its keys are quiet.
//
// The notices cost etcd nothing, as they come from the refresh that [WithCursorRefresh]
// sets the pace of. Each follows all events up to its revision. A watch that has anything
// unread gets none. They need etcd 3.4.38, 3.5.24, 3.6.6 or later, with no proxy between.
//
// If the cluster may have been restored from a snapshot since a revision was saved, check
// it before resuming: docs/checkpoints.md shows how.
func WithCheckpoints() Option {
	return func(s *settings) error {
		s.checkpoints = true
		return nil
	}
}

func checkInterval(option string, d time.Duration) error {
	if d != 0 && d < minInterval {
		return fmt.Errorf("watchstream: %s(%v): pass at least %v, or 0 to turn it off", option, d, minInterval)
	}
	return nil
}

// WithSharedPrefix has the Watcher keep one watch on the server for each prefix, for as long as
// any watch lies under it, and serve those watches from it. That is far cheaper for thousands of
// keys, but the client then receives every write under the prefix, wanted or not. The watches also
// lag together: if the prefix falls behind a compaction, even those of quiet keys end.
//
// If the user may not read all of a prefix, that is logged, and each watch gets its own. The
// option may be given more than once. Prefixes may repeat or nest, but not be empty. They are
// keys as etcd has them, so under namespace.NewWatcher they include the namespace.
func WithSharedPrefix(prefixes ...string) Option {
	return func(s *settings) error {
		if len(prefixes) == 0 || slices.Contains(prefixes, "") {
			return fmt.Errorf("watchstream: WithSharedPrefix(%q): name a prefix, as an empty one would bring every write in the cluster", prefixes)
		}
		s.sharedPrefixes = slices.Concat(s.sharedPrefixes, prefixes)
		slices.SortStableFunc(s.sharedPrefixes, func(a, b string) int { return len(a) - len(b) })
		return nil
	}
}

// WithoutSharing gives every watch its own watch on the server. By default, identical watches share
// one. It overrides [WithSharedPrefix].
func WithoutSharing() Option {
	return func(s *settings) error {
		s.share = false
		return nil
	}
}

// WithStateHandler has handle called with each change of state, one at a time and in
// order, on a goroutine of its own. It may block or call the Watcher without delaying
// any watch. If it falls 4,096 changes behind, the oldest are dropped.
func WithStateHandler(handle func(StateChange)) Option {
	return func(s *settings) error {
		if handle == nil {
			return errors.New("watchstream: WithStateHandler(nil): pass a function, or leave the option out")
		}
		s.onStateChange = func(c report.Change) { handle(publicChange(c)) }
		return nil
	}
}
