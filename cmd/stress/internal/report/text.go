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
	line := indent
	for word := range strings.FieldsSeq(Printable(text)) {
		if line != indent && utf8.RuneCountInString(line+word) > columns {
			b.WriteString(strings.TrimSuffix(line, " ") + "\n")
			line = indent
		}
		line += word + " "
	}
	return b.String() + strings.TrimSuffix(line, " ") + "\n"
}
