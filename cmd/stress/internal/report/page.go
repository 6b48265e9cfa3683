package report

import (
	"embed"
	"html/template"
	"io"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

//go:embed *.tmpl
var sources embed.FS

// templates escapes all text by its context, in the SVG as in the HTML.
var templates = template.Must(template.New("").Funcs(template.FuncMap{
	"row":       newRow,
	"fleetRow":  newFleetRow,
	"isFleet":   isFleet,
	"verdict":   verdictOf,
	"remarks":   remarks,
	"setting":   setting,
	"printable": terminal.Printable,
	"number":    result.Number,
	"geometry":  func() geometry { return frame },
}).ParseFS(sources, "*.tmpl"))

// geometry is the constants of a panel, for the templates.
type geometry struct {
	Width, Left, Right, DelayTop, DelayBottom, CountTop, CountBottom int
}

var frame = geometry{panelWidth, plotLeft, plotRight, delayTop, delayBottom, countTop, countBottom}

// BandHeight is the height of both plots and the gap between them.
func (g geometry) BandHeight() int { return g.CountBottom - g.DelayTop }

type view struct {
	result.Session
	Panels        []panel
	Width, Height int
}

// Page writes s as one HTML page that refers to nothing else.
func Page(w io.Writer, s result.Session) error {
	if s.Check != nil {
		return templates.ExecuteTemplate(w, "check.tmpl", newCheckView(s))
	}
	return templates.ExecuteTemplate(w, "page.tmpl", view{Session: s, Panels: panels(s.Runs)})
}

// Chart writes the page's panels as one SVG image, with a background of its own
// so that it is legible on any page.
func Chart(w io.Writer, s result.Session) error {
	if s.Check != nil {
		return templates.ExecuteTemplate(w, "check chart", newCheckView(s).Chart())
	}
	const margin, heading, perRow = 10, 34, 2
	v := view{Session: s, Panels: panels(s.Runs), Width: perRow*panelWidth + 2*margin}
	for i := range v.Panels {
		p := &v.Panels[i]
		p.X, p.Y = margin+i%perRow*panelWidth, heading+i/perRow*p.Height
		v.Height = p.Y + p.Height
	}
	return templates.ExecuteTemplate(w, "chart.tmpl", v)
}
