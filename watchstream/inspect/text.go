package inspect

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

// maxText is how many bytes of a key are shown. A key may have over a million.
const maxText = 512

// text is escape for what may be too long to show.
func text(s string) string {
	if len(s) > maxText {
		return fmt.Sprintf("%s… (%d bytes)", escape(s[:maxText]), len(s))
	}
	return escape(s)
}

// escape writes backslashes, and all that is not printable UTF-8, as a Go string would have them.
func escape(s string) string {
	quoted := strconv.Quote(s)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

// unescape undoes escape. It returns s as it is if that has a backslash that escape cannot have written.
func unescape(s string) string {
	if plain, err := strconv.Unquote(`"` + strings.ReplaceAll(s, `"`, `\"`) + `"`); err == nil && utf8.ValidString(s) {
		return plain
	}
	return s
}
