// Package terminal is what the commands have in common: exit codes, and the flags that say how to reach etcd.
package terminal

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unicode"
)

// The exit codes are etcdctl's, and a shell's for Ctrl-C.
const (
	Failed       = 1
	NoConnection = 2
	BadArguments = 128
	Interrupted  = 130
)

type exit struct {
	error
	code int
}

// Exit returns an error with its exit code. Any other error is a bad argument.
func Exit(code int, cause error) error { return exit{cause, code} }

// Finish prints err, if there is one, and returns the exit code.
func Finish(command string, err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, command+":", Printable(err.Error()))
	if e, ok := errors.AsType[exit](err); ok {
		return e.code
	}
	return BadArguments
}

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
