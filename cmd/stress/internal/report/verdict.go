package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fatih/color"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// A verdict is how a run's verdict looks.
type verdict struct {
	short  string // in a terminal's table
	hue    color.Attribute
	Long   string // on the page and in the chart
	Class  string
	colour string
}

func verdictOf(run result.Run) verdict {
	word := strings.ToUpper(string(run.Verdict))
	switch {
	case run.Verdict != result.Pass:
		return verdict{word, color.FgRed, word, string(run.Verdict), "#cf222e"}
	case len(run.Silences) > 0:
		return verdict{word + "*", color.FgYellow, word + ", but silent", "silent", "#9a6700"}
	default:
		return verdict{word, color.FgGreen, word, string(run.Verdict), "#1a7f37"}
	}
}

// remarks are a run's notes, after a sentence on its silences if it has any.
func remarks(run result.Run) []string {
	if len(run.Silences) == 0 {
		return run.Notes
	}
	var faults []string
	for _, s := range run.Silences {
		faults = append(faults, fmt.Sprintf("%s (%v)", s.Fault, s.Length))
	}
	sentence := "The surviving watch stayed silent for as long as a fault lasted: " + strings.Join(faults, ", ") + "."
	return slices.Concat([]string{sentence}, run.Notes)
}
