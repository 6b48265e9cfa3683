package report

import "github.com/watchstream/etcdwatch/cmd/stress/internal/result"

// A checkChart has a pair of bars for each endpoint, below its name.
type checkChart struct {
	Summary       string
	Width, Height int
	Bars          []checkBars
}

type checkBars struct {
	checkRow
	Colour                   string
	Y, OpenWidth, EventWidth int
}

// Chart is for the templates.
func (v checkView) Chart() checkChart {
	const width, longestBar, top, pitch = 640, 540, 62, 54
	longest := result.Millis(1)
	for _, e := range v.Check.Endpoints {
		longest = max(longest, orZero(e.Open), orZero(e.Event))
	}
	c := checkChart{Summary: v.Summary, Width: width, Height: top + pitch*len(v.Rows)}
	for i, e := range v.Check.Endpoints {
		c.Bars = append(c.Bars, checkBars{
			checkRow: v.Rows[i], Colour: v.Rows[i].Verdict.colour, Y: top + pitch*i,
			OpenWidth: int(longestBar * orZero(e.Open) / longest), EventWidth: int(longestBar * orZero(e.Event) / longest),
		})
	}
	return c
}

func orZero(m *result.Millis) result.Millis {
	if m == nil {
		return 0
	}
	return *m
}
