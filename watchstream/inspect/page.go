package inspect

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"strconv"
	"sync"
	"time"
)

//go:embed page.tmpl
var pageSource string

var page = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("page").Funcs(template.FuncMap{
		"count": count, "size": size, "duration": duration,
	}).Parse(pageSource))
})

func writePage(w io.Writer, s snapshot, q query) error {
	return page().Execute(w, struct {
		snapshot
		// Prefix is for links, and PrefixText for people.
		Prefix, PrefixText string
		Limit, MaxLimit    int
	}{s, q.prefix, escape(q.unescaped), q.limit, maxLimit})
}

// count writes n with a comma between thousands.
func count(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", count(n/1000), n%1000)
}

func size(bytes int64) string {
	switch n := float64(bytes); {
	case bytes < 1<<10:
		return fmt.Sprintf("%d B", bytes)
	case bytes < 1<<20:
		return fmt.Sprintf("%.1f KiB", n/(1<<10))
	default:
		return fmt.Sprintf("%.1f MiB", n/(1<<20))
	}
}

func duration(seconds float64) string {
	switch {
	case seconds < 1:
		return fmt.Sprintf("%.1f ms", seconds*1000)
	case seconds < 60:
		return fmt.Sprintf("%.1f s", seconds)
	default:
		return (time.Duration(seconds) * time.Second).String()
	}
}
