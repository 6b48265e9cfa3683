package report

import (
	"slices"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

const laneHeight = 13

// A lane is a line below the plots with a dot for each mark of one name.
type lane struct {
	Label string
	Y     int
	Dots  []float64
}

// placeMarks names every mark: each beside its line if all have room there, and
// otherwise all in lanes, whose number does not grow with the length of a run.
func placeMarks(marks []result.Mark, x func(result.Millis) float64) ([]tick, []lane) {
	if ticks, ok := labelInPlace(marks, x); ok {
		return ticks, nil
	}
	var ticks []tick
	var lanes []lane
	for _, m := range marks {
		i := slices.IndexFunc(lanes, func(l lane) bool { return l.Label == m.Label })
		if i < 0 {
			i = len(lanes)
			lanes = append(lanes, lane{Label: m.Label, Y: panelHeight + i*laneHeight})
		}
		ticks, lanes[i].Dots = append(ticks, tick{At: x(m.At)}), append(lanes[i].Dots, x(m.At))
	}
	return ticks, lanes
}

func labelInPlace(marks []result.Mark, x func(result.Millis) float64) (ticks []tick, ok bool) {
	free := 0.0
	for _, m := range marks {
		t, width := tick{At: x(m.At), Label: m.Label}, float64(charWidth*len(m.Label))
		switch {
		case t.At >= free && t.At+width <= panelWidth:
			free = t.At + width + charWidth
		case t.At-width >= free:
			t.Before, free = true, panelWidth
		default:
			return nil, false
		}
		ticks = append(ticks, t)
	}
	return ticks, true
}
