package report

import (
	"fmt"
	"strings"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

const fleetFormat = "%-11s %6s  %5s %6s %6s %9s  %5s  %7s %9s  %7s  %5s  %s\n"

// isFleet reports whether s has a fleet's columns in place of the probes'.
func isFleet(s result.Session) bool { return s.Parameters.Clients > 0 }

// A fleetRow is a fleet's cells, the same in the terminal and on the page.
type fleetRow struct {
	row
	Opening, Quiet, Drop, Partition phaseCells
	IdleRate, Silent                string
}

type phaseCells struct{ Logins, Took string }

func newFleetRow(run result.Run) fleetRow {
	var f result.Fleet
	if run.Fleet != nil {
		f = *run.Fleet
	}
	r := fleetRow{
		row: newRow(run), IdleRate: nothing, Silent: nothing,
		Opening: newPhaseCells(f.Open), Quiet: newPhaseCells(f.Quiet), Drop: newPhaseCells(f.Drop), Partition: newPhaseCells(f.Partition),
	}
	if f.IdleRate != nil {
		r.IdleRate = fmt.Sprintf("%.2f", *f.IdleRate)
	}
	// Silent watches end a run in any phase but the last, so only one phase has them.
	for _, p := range []*result.Phase{f.Open, f.Drop, f.Partition} {
		if p != nil {
			r.Silent = result.Number(p.Silent)
		}
	}
	return r
}

func newPhaseCells(p *result.Phase) phaseCells {
	switch {
	case p == nil:
		return phaseCells{nothing, nothing}
	case p.Took == 0: // the run ended before the phase's write
		return phaseCells{result.Number(p.Logins), nothing}
	case p.Silent > 0:
		return phaseCells{result.Number(p.Logins), ">" + p.Took.String()}
	default:
		return phaseCells{result.Number(p.Logins), p.Took.String()}
	}
}

func writeFleetRows(w *strings.Builder, runs []result.Run, verdict func(result.Run) string) {
	fmt.Fprintf(w, "%20s%s  %5s  %s  %7s\n", "", "---------- LOGINS -----------", "IDLE", "--- RECOVERY ----", "SILENT")
	fmt.Fprintf(w, fleetFormat, "CLIENT", "OPEN", "open", "quiet", "drop", "partition", "REQ/S", "drop", "partition", "WATCHES", "LOST", "VERDICT")
	for _, run := range runs {
		r := newFleetRow(run)
		fmt.Fprintf(w, fleetFormat, run.Client, r.Open, r.Opening.Logins, r.Quiet.Logins, r.Drop.Logins, r.Partition.Logins,
			r.IdleRate, r.Drop.Took, r.Partition.Took, r.Silent, r.Lost, verdict(run))
	}
}
