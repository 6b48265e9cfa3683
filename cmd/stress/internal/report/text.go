package report

import (
	"strings"
	"unicode/utf8"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

// columns is the width that all terminal output fits.
const columns = 100

// Paragraph makes text printable and breaks it into indented lines that fit.
func Paragraph(indent, text string) string {
	var b strings.Builder
	width := columns - len(indent)
	for rest := []rune(strings.TrimSpace(terminal.Printable(text))); len(rest) > 0; {
		line := string(rest[:min(width, len(rest))])
		if space := strings.LastIndexByte(line, ' '); space > 0 && len(rest) > width && rest[width] != ' ' {
			line = line[:space]
		}
		b.WriteString(indent + strings.TrimSpace(line) + "\n")
		rest = rest[utf8.RuneCountInString(line):]
	}
	return b.String()
}
