package report

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// columns is the width that all terminal output fits.
const columns = 100

// Printable escapes whatever a terminal would obey rather than show, line breaks
// and direction overrides included.
func Printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// Paragraph makes text printable and breaks it into indented lines that fit.
func Paragraph(indent, text string) string {
	var b strings.Builder
	width := columns - len(indent)
	for rest := []rune(strings.TrimSpace(Printable(text))); len(rest) > 0; {
		line := string(rest[:min(width, len(rest))])
		if space := strings.LastIndexByte(line, ' '); space > 0 && len(rest) > width && rest[width] != ' ' {
			line = line[:space]
		}
		b.WriteString(indent + strings.TrimSpace(line) + "\n")
		rest = rest[utf8.RuneCountInString(line):]
	}
	return b.String()
}
