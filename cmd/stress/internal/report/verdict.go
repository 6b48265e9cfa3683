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
	if run.Verdict == result.Pass && len(run.Silences) > 0 {
		return qualifiedPass("silent")
	}
	return look(run.Verdict)
}

func look(v result.Verdict) verdict {
	word := strings.ToUpper(string(v))
	switch v {
	case result.Pass:
		return verdict{word, color.FgGreen, word, string(v), "#1a7f37"}
	case result.Skipped:
		return verdict{word, color.Faint, word, "aside", "#57606a"}
	default:
		return verdict{word, color.FgRed, word, string(v), "#cf222e"}
	}
}

func qualifiedPass(but string) verdict {
	return verdict{"PASS*", color.FgYellow, "PASS, but " + but, "silent", "#9a6700"}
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
