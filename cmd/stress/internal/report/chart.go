package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// The geometry of one run's panel, in SVG units.
const (
	panelWidth  = 420
	panelHeight = 318
	plotLeft    = 92 // room for the name of a lane
	plotRight   = panelWidth - 14
	delayTop    = 66
	delayBottom = 186
	countTop    = 218
	countBottom = 288

	// The axis of delays is logarithmic, and begins at 0.1 ms.
	lowestDecade = -1
	// charWidth is a generous width for one character of a label.
	charWidth = 6
)

// A panel is one run drawn: delays above, and below the server's watchers or a
// fleet's logins.
type panel struct {
	Title, Verdict string
	Colour         string // of the verdict
	Fleet          bool
	Height         int
	X, Y           int // its place in a chart of several

	DelayTicks, CountTicks, TimeTicks []tick
	Delivery, NewWatch                string // points of a polyline
	Watchers, WatchersArea            string
	Marks                             []tick
	Lanes                             []lane
	Hang                              *band
	// Finished is where a run ended well before the axis does, lest it look hung.
	Finished float64
}

// A tick is a position along one axis. A mark that is named in a lane has no label.
type tick struct {
	At    float64
	Label string
	// Before puts the label to the left of a mark.
	Before bool
}

// A band is the time that a client hung.
type band struct {
	X, Width float64
	Waiting  string // the age of the oldest event owed, as a polyline
}

// Middle is where the band's label goes.
func (b band) Middle() float64 { return round(b.X + b.Width/2) }

// scales are shared by all panels of a session, so that they can be compared by eye.
type scales struct {
	highestDecade int
	maxCount      float64
	end           map[result.Transport]result.Millis
}

// drawn is run's timeline, with a fleet's series in the places of those that they replace.
func drawn(run result.Run) result.Timeline {
	t := run.Timeline
	if run.Fleet != nil {
		t.Delivery, t.Watchers = t.Overdue, t.Logins
	}
	return t
}

func newScales(runs []result.Run) scales {
	s := scales{highestDecade: 3, maxCount: 1, end: map[result.Transport]result.Millis{}}
	for _, run := range runs {
		t := drawn(run)
		s.end[run.Transport] = max(s.end[run.Transport], t.End, 1)
		longest := float64(max(run.Delivery.Waiting, run.NewWatch.Waiting, 1))
		for _, p := range slices.Concat(t.Delivery, t.NewWatch) {
			longest = max(longest, p.Value)
		}
		s.highestDecade = max(s.highestDecade, int(math.Ceil(math.Log10(longest))))
		for _, p := range t.Watchers {
			s.maxCount = max(s.maxCount, p.Value)
		}
	}
	return s
}

func (s scales) delayY(ms float64) float64 {
	decades := math.Log10(max(ms, math.Pow10(lowestDecade))) - lowestDecade
	return round(delayBottom - (delayBottom-delayTop)*decades/float64(s.highestDecade-lowestDecade))
}

func (s scales) countY(n float64) float64 {
	return round(countBottom - (countBottom-countTop)*max(n, 0)/s.maxCount)
}

func panels(runs []result.Run) []panel {
	s := newScales(runs)
	var all []panel
	height := 0
	for _, run := range runs {
		p := s.panel(run)
		all, height = append(all, p), max(height, panelHeight+len(p.Lanes)*laneHeight)
	}
	for i := range all {
		all[i].Height = height
	}
	return all
}

func (s scales) panel(run result.Run) panel {
	t, end := drawn(run), s.end[run.Transport]
	x := func(at result.Millis) float64 { return round(plotLeft + (plotRight-plotLeft)*float64(at/end)) }
	p := panel{
		Title:    run.Name(),
		Verdict:  verdictOf(run).Long,
		Colour:   verdictOf(run).colour,
		Fleet:    run.Fleet != nil,
		Delivery: polyline(t.Delivery, x, s.delayY),
		NewWatch: polyline(t.NewWatch, x, s.delayY),
		Watchers: polyline(t.Watchers, x, s.countY),
	}
	p.Marks, p.Lanes = placeMarks(t.Marks, x)
	for decade := lowestDecade; decade <= s.highestDecade; decade++ {
		ms := math.Pow10(decade)
		p.DelayTicks = append(p.DelayTicks, tick{At: s.delayY(ms), Label: delayLabel(ms)})
	}
	if n := len(t.Watchers); n > 0 {
		p.WatchersArea = fmt.Sprintf("%v,%d %s %v,%d", x(t.Watchers[0].At), countBottom, p.Watchers, x(t.Watchers[n-1].At), countBottom)
		for count, step := 0.0, max(niceStep(s.maxCount/4.5), 1); count <= s.maxCount; count += step {
			p.CountTicks = append(p.CountTicks, tick{At: s.countY(count), Label: result.Number(int(count))})
		}
	}
	for at, step := 0.0, niceStep(float64(end)/7); at <= float64(end); at += step {
		p.TimeTicks = append(p.TimeTicks, tick{At: x(result.Millis(at)), Label: decimal(at/1000) + "s"})
	}
	if t.HungAt == nil && t.End > 0 && t.End < end*0.8 {
		p.Finished = x(t.End)
	}
	if t.HungAt != nil {
		from := *t.HungAt
		var waiting []result.Point
		for age := result.Millis(1); from+age < t.End; age *= 1.25 {
			waiting = append(waiting, result.Point{At: from + age, Value: float64(age)})
		}
		waiting = append(waiting, result.Point{At: t.End, Value: float64(t.End - from)})
		p.Hang = &band{X: x(from), Width: round(x(t.End) - x(from)), Waiting: polyline(waiting, x, s.delayY)}
	}
	return p
}

func polyline(points []result.Point, x func(result.Millis) float64, y func(float64) float64) string {
	pairs := make([]string, len(points))
	for i, p := range points {
		pairs[i] = decimal(x(p.At)) + "," + decimal(y(p.Value))
	}
	return strings.Join(pairs, " ")
}

// niceStep is the lowest of 1, 2, 5, 10, 20 and so on that is at least least.
func niceStep(least float64) float64 {
	unit := math.Pow10(int(math.Floor(math.Log10(least))))
	for _, factor := range []float64{1, 2, 5} {
		if factor*unit >= least {
			return factor * unit
		}
	}
	return 10 * unit
}

func delayLabel(ms float64) string {
	if ms >= 1000 {
		return decimal(ms/1000) + "s"
	}
	return decimal(ms) + "ms"
}

func decimal(f float64) string { return strconv.FormatFloat(f, 'g', 6, 64) }

func round(f float64) float64 { return math.Round(f*10) / 10 }
