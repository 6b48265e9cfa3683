// Package report shows a session: as a table, as JSON, as a page and as a chart.
package report

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/fatih/color"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

const (
	rowFormat = "%-11s  %-9s %6s  %6s %6s %7s  %9s  %6s  %7s %8s  %s\n"
	// nothing stands in a cell for a figure that was not measured.
	nothing = "-"
)

// JSON writes s as one object.
func JSON(w io.Writer, s result.Session) error { return json.NewEncoder(w).Encode(s) }

// Table writes s for a terminal, with colour if asked.
func Table(w io.Writer, s result.Session, colour bool) error {
	paint := func(text string, attributes ...color.Attribute) string {
		if !colour {
			return text
		}
		c := color.New(attributes...)
		c.EnableColor()
		return c.Sprint(text)
	}
	var b strings.Builder
	if s.Check != nil {
		writeCheck(&b, s, paint)
	} else {
		writeRuns(&b, s, paint)
	}
	_, err := io.WriteString(w, b.String())
	return err
}

// A painter colours text, if colour is wanted.
type painter func(text string, attributes ...color.Attribute) string

func writeRuns(b *strings.Builder, s result.Session, paint painter) {
	b.WriteString(Paragraph("", s.Scenario+": "+s.Description) + Paragraph("", setting(s)) + "\n")
	writeRows := writeProbeRows
	if isFleet(s) {
		writeRows = writeFleetRows
	}
	writeRows(b, s.Runs, func(run result.Run) string {
		v := verdictOf(run)
		return paint(v.short, v.hue, color.Bold)
	})
	gap := "\n"
	for _, run := range s.Runs {
		if run.Reason == "" {
			if len(remarks(run)) > 0 {
				b.WriteString(gap + Paragraph("", run.Name()+": "+strings.Join(remarks(run), " ")))
				gap = ""
			}
			continue
		}
		gap = "\n"
		b.WriteString("\n" + paint(run.Name(), color.Bold) + "\n")
		b.WriteString(Paragraph("  ", strings.Join(slices.Concat([]string{run.Reason}, remarks(run)), " ")))
		if len(run.Goroutines) > 0 {
			b.WriteString("  Goroutines that wait in watch code:\n")
		}
		for _, g := range run.Goroutines {
			fmt.Fprintf(b, "  %7s %s  %-36s %-15s %s\n", result.Number(g.Count), g.Side, g.Function, g.Location, "in "+g.WaitsIn)
		}
	}
}

func writeProbeRows(w *strings.Builder, runs []result.Run, verdict func(result.Run) string) {
	fmt.Fprintf(w, "%31s%s  %9s  %6s  %s\n", "", "-- SURVIVING WATCH --", "NEW WATCH", "SERVER", "---- EVENTS ----")
	fmt.Fprintf(w, rowFormat, "CLIENT", "TRANSPORT", "OPEN", "p50", "p99", "max", "max", "CLEAN", "LOST", "REPEATED", "VERDICT")
	for _, run := range runs {
		r := newRow(run)
		fmt.Fprintf(w, rowFormat, run.Client, run.Transport, r.Open, r.P50, r.P99, r.Max, r.NewWatch, r.Clean,
			r.Lost, r.Repeated, verdict(run))
	}
}

// setting says where the runs took place.
func setting(s result.Session) string {
	v := s.Versions
	server := "embedded etcd " + v.EtcdServer
	if len(s.Parameters.Endpoints) > 0 {
		server = fmt.Sprintf("etcd at %s (version %s)", strings.Join(s.Parameters.Endpoints, ", "), v.EtcdServer)
	}
	return fmt.Sprintf("%s, client %s, %s, %s, %s", server, v.EtcdClient, v.Go, v.Platform, result.Count(v.CPUs, "CPU", "CPUs"))
}

// A row is a run's cells, the same in the terminal and on the page.
type row struct {
	Open, P50, P99, Max, NewWatch, Clean, Lost, Repeated string
}

func newRow(run result.Run) row {
	r := row{
		Open: nothing, P50: nothing, P99: nothing, Clean: nothing,
		Max: worst(run.Delivery), NewWatch: worst(run.NewWatch),
		Lost: result.Number(run.Lost), Repeated: result.Number(run.Repeated),
	}
	if run.Open != nil {
		r.Open = run.Open.String()
	}
	// The percentiles of the few events that came before a hang would flatter it.
	if run.Delivery.Count > 0 && run.Verdict != result.Hung {
		r.P50, r.P99 = run.Delivery.P50.String(), run.Delivery.P99.String()
	}
	switch {
	case run.Clean != nil:
		r.Clean = run.Clean.String()
	case run.Verdict == result.Hung && len(run.Timeline.Watchers) > 0:
		r.Clean = "never"
	}
	if run.Verdict == result.Error {
		r.Lost, r.Repeated = nothing, nothing
	}
	return r
}

func worst(l result.Latency) string {
	switch {
	case l.Waiting > l.Max:
		return ">" + l.Waiting.String()
	case l.Count == 0:
		return nothing
	default:
		return l.Max.String()
	}
}
