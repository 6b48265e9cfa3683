package main

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/fatih/color"
	"golang.org/x/term"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/report"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" }

// checkWritable leaves path as it was, so that a session that fails costs no old report.
func checkWritable(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err == nil {
		return errors.Join(f.Close(), os.Remove(path))
	}
	if errors.Is(err, fs.ErrExist) {
		f, err = os.OpenFile(path, os.O_WRONLY, 0)
	}
	if err != nil {
		return err
	}
	return f.Close()
}

// An output is where the results go.
type output struct {
	format string // of stdout
	report string // a file, or empty
}

// publish prints the results and writes the report, each even if the other fails.
func (o output) publish(s result.Session) error {
	printErr := o.print(s)
	if o.report == "" {
		return printErr
	}
	if err := o.writeReport(s); err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "\nWrote", terminal.Printable(o.report))
	return printErr
}

func (o output) isJSON() bool { return o.format == "json" }

func (o output) print(s result.Session) error {
	if o.isJSON() {
		return report.JSON(os.Stdout, s)
	}
	// The library has looked at NO_COLOR, TERM and whether stdout is a terminal.
	return report.Table(color.Output, s, !color.NoColor)
}

func (o output) writeReport(s result.Session) error {
	render := report.Page
	if strings.EqualFold(filepath.Ext(o.report), ".svg") {
		render = report.Chart
	}
	var page bytes.Buffer
	if err := render(&page, s); err != nil {
		return err
	}
	if err := os.WriteFile(o.report, page.Bytes(), 0o666); err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	return nil
}
