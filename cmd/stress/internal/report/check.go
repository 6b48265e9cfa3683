package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/fatih/color"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// idDigits tells a cluster's members apart, and leaves room for an endpoint's name.
const idDigits = 8

// A checkView is a check's text, the same in the terminal and on the page.
type checkView struct {
	result.Session
	Setting, Summary string
	Rows             []checkRow
	Failures, Notes  []string
}

type checkRow struct {
	Endpoint, Member, Version, Leader, Behind, Open, Event, Cause string
	Verdict                                                       verdict
}

func newCheckView(s result.Session) checkView {
	v := checkView{
		Session: s, Summary: Summary(*s.Check),
		Setting: fmt.Sprintf("%s, in %v, with %s", s.Started.Format("2006-01-02 15:04:05 MST"), s.Check.Took, result.Count(s.Check.Writes, "write", "writes")),
	}
	for _, e := range s.Check.Endpoints {
		v.Rows = append(v.Rows, newCheckRow(e, s.Check.Writes > 0))
		if e.Reason != "" {
			v.Failures = append(v.Failures, e.Reason)
		}
	}
	v.Failures = append(v.Failures, s.Check.Failures...)
	v.Notes = slices.Concat(endpointNotes(s.Check.Endpoints), s.Check.Notes)
	return v
}

func newCheckRow(e result.Endpoint, written bool) checkRow {
	id := func(hex string) string { return cmp.Or(hex[:min(len(hex), idDigits)], nothing) }
	r := checkRow{
		Endpoint: terminal.Printable(e.Endpoint), Member: id(e.Member), Leader: id(e.Leader),
		Version: cmp.Or(terminal.Printable(e.Version), nothing), Cause: strings.ReplaceAll(string(e.Cause), "_", " "),
		Behind: nothing, Open: nothing, Event: nothing, Verdict: look(e.Verdict),
	}
	if e.Behind != nil {
		r.Behind = result.Number(int(*e.Behind))
	}
	if e.Open != nil {
		r.Open = e.Open.String()
	}
	if e.Event != nil {
		r.Event = e.Event.String()
	}
	if e.Verdict == result.Pass && !written {
		r.Verdict = qualifiedPass("events unchecked")
	}
	return r
}

// endpointNotes says each thing once, after the endpoints that it is true of.
func endpointNotes(endpoints []result.Endpoint) (notes []string) {
	subjects := make(map[string][]string)
	for _, e := range endpoints {
		for _, note := range e.Notes {
			if subjects[note] == nil {
				notes = append(notes, note)
			}
			subjects[note] = append(subjects[note], e.Endpoint)
		}
	}
	for i, note := range notes {
		notes[i] = strings.Join(subjects[note], ", ") + ": " + note
	}
	return notes
}

// Summary answers a check's question in a few words.
func Summary(c result.Check) string {
	failed := c.Count(result.Fail)
	endpoints := result.Count(failed+c.Count(result.Pass), "endpoint", "endpoints")
	switch {
	case failed > 0:
		return fmt.Sprintf("%d of %s failed", failed, endpoints)
	case !c.Passed():
		return "the check could not be completed"
	case c.Writes == 0:
		return "watches open at " + endpoints + ", but events went unchecked"
	default:
		return "watches work at " + endpoints
	}
}

func writeCheck(b *strings.Builder, s result.Session, paint painter) {
	v := newCheckView(s)
	b.WriteString(Paragraph("", s.Scenario+": "+s.Description) + Paragraph("", v.Setting) + "\n")

	heading := checkRow{Endpoint: "ENDPOINT", Member: "MEMBER", Version: "VERSION", Leader: "LEADER", Behind: "BEHIND", Open: "OPEN", Event: "EVENT"}
	endpointWidth, versionWidth := len(heading.Endpoint), len(heading.Version)
	for _, r := range v.Rows {
		endpointWidth, versionWidth = max(endpointWidth, len(r.Endpoint)), max(versionWidth, len(r.Version))
	}
	writeRow := func(r checkRow, verdict string) {
		fmt.Fprintf(b, "%-*s  %-8s  %-*s  %-8s %7s %6s %6s  %s\n",
			endpointWidth, r.Endpoint, r.Member, versionWidth, r.Version, r.Leader, r.Behind, r.Open, r.Event, verdict)
	}
	writeRow(heading, "VERDICT")
	for _, r := range v.Rows {
		writeRow(r, strings.TrimSpace(paint(r.Verdict.short, r.Verdict.hue, color.Bold)+" "+r.Cause))
	}

	writeList := func(title string, sentences []string) {
		if len(sentences) > 0 {
			b.WriteString("\n" + paint(title, color.Bold) + "\n")
		}
		for _, sentence := range sentences {
			b.WriteString("- " + strings.TrimPrefix(Paragraph("  ", sentence), "  "))
		}
	}
	writeList("Failures", v.Failures)
	writeList("Notes", v.Notes)
	// The command's last line says so if it failed.
	if s.Passed {
		b.WriteString("\n" + Paragraph("", "check: "+v.Summary))
	}
}
