package scenario

import (
	"math"
	"slices"
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

const (
	// A timeline has a point for each slice of time: minSlice, or longer in a long run.
	minSlice  = 50 * time.Millisecond
	maxSlices = 500
)

// A record is a run's clock, and what was measured by it.
type record struct {
	epoch time.Time
	slice time.Duration

	mu       sync.Mutex
	from     time.Duration // delays that end earlier are charted, but not summed up
	delivery series
	newWatch series
	counts   []result.Point
	logins   []result.Point
	overdue  []result.Point
	marks    []result.Mark
}

// A lastWrite is the latest acknowledged write to a key.
type lastWrite struct {
	rev   int64
	began time.Duration
}

// A series is the delays of one kind of probe.
type series struct {
	histogram result.Histogram
	worst     []result.Point
	last      time.Duration // when the latest one ended
}

func newRecord(length time.Duration) *record {
	return &record{epoch: time.Now(), slice: max(minSlice, length/maxSlices), from: math.MaxInt64}
}

// start sets the clock to zero. Nothing may be using it.
func (rec *record) start() { rec.epoch = time.Now() }

func (rec *record) now() time.Duration { return time.Since(rec.epoch) }

// measure begins the part of the run that the table sums up, and returns the time.
// A delay that is under way counts in full.
func (rec *record) measure() time.Duration {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	rec.from = rec.now()
	return rec.from
}

func (rec *record) mark(label string) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	rec.marks = append(rec.marks, result.Mark{At: result.InMillis(rec.now()), Label: label})
}

// delay adds to s a delay that began at began and ends now.
func (rec *record) delay(s *series, began time.Duration) {
	now := rec.now()
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if now >= rec.from {
		s.histogram.Add(now - began)
	}
	s.last = max(s.last, now)
	p := result.Point{At: result.InMillis(now.Truncate(rec.slice)), Value: float64(result.InMillis(now - began))}
	if n := len(s.worst); n > 0 && s.worst[n-1].At >= p.At {
		s.worst[n-1].Value = max(s.worst[n-1].Value, p.Value)
	} else {
		s.worst = append(s.worst, p)
	}
}

func (rec *record) watchers(count int) { rec.sample(&rec.counts, float64(count)) }

func (rec *record) fleet(logins int, overdue time.Duration) {
	rec.sample(&rec.logins, float64(logins))
	rec.sample(&rec.overdue, float64(result.InMillis(overdue)))
}

// sample keeps the last value of each slice.
func (rec *record) sample(points *[]result.Point, value float64) {
	now := rec.now()
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if n := len(*points); n > 1 && (*points)[n-1].At.Duration() >= now.Truncate(rec.slice) {
		*points = (*points)[:n-1]
	}
	*points = append(*points, result.Point{At: result.InMillis(now), Value: value})
}

// fill copies the measurements into run, which ended with h if that is not nil.
func (rec *record) fill(run *result.Run, h *hang) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	run.Delivery, run.NewWatch = rec.delivery.histogram.Latency(), rec.newWatch.histogram.Latency()
	run.Timeline = result.Timeline{
		End:      result.InMillis(rec.now()),
		Marks:    slices.Clone(rec.marks),
		Delivery: slices.Clone(rec.delivery.worst),
		NewWatch: slices.Clone(rec.newWatch.worst),
		Watchers: slices.Clone(rec.counts),
		Logins:   slices.Clone(rec.logins),
		Overdue:  slices.Clone(rec.overdue),
	}
	if h != nil {
		run.Timeline.HungAt = new(result.InMillis(max(rec.delivery.last, rec.newWatch.last)))
		run.Delivery.Waiting = result.InMillis(h.seen - rec.delivery.last)
		run.NewWatch.Waiting = result.InMillis(h.seen - rec.newWatch.last)
	}
}
