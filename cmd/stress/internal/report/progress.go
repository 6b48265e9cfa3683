package report

import (
	"fmt"
	"io"

	"github.com/schollz/progressbar/v3"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// A Bar shows the progress of one run on one line of a terminal.
type Bar struct {
	bar   *progressbar.ProgressBar
	title string
}

// NewBar draws a bar for the run called title.
func NewBar(terminal io.Writer, title string) *Bar {
	b := &Bar{title: title, bar: progressbar.NewOptions(100,
		progressbar.OptionSetWriter(terminal),
		progressbar.OptionSetWidth(12),
		progressbar.OptionSetPredictTime(false),
		progressbar.OptionSetElapsedTime(false),
		progressbar.OptionClearOnFinish(),
	)}
	b.Show(result.Progress{Phase: "starting"})
	return b
}

// Show redraws the bar. A terminal that cannot be written to loses only the bar.
func (b *Bar) Show(p result.Progress) {
	b.bar.Describe(fmt.Sprintf("%-28s %-24s", b.title, p.Phase))
	// The library stops drawing a bar that has been full, and phases start anew.
	_ = b.bar.Set(min(max(100*p.Done/max(p.Total, 1), 0), 99))
}

// Clear erases the bar.
func (b *Bar) Clear() { _ = b.bar.Finish() }
