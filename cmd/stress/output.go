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

// publish prints the results and writes the report, each even if the other fails.
func (s *session) publish(out result.Session) error {
	var err error
	if s.json {
		err = report.JSON(os.Stdout, out)
	} else {
		// The library has looked at NO_COLOR, TERM and whether stdout is a terminal.
		err = report.Table(color.Output, out, !color.NoColor)
	}
	if s.report == "" {
		return err
	}
	render := report.Page
	if strings.EqualFold(filepath.Ext(s.report), ".svg") {
		render = report.Chart
	}
	var page bytes.Buffer
	if err := render(&page, out); err != nil {
		return err
	}
	if err := os.WriteFile(s.report, page.Bytes(), 0o666); err != nil {
		return fmt.Errorf("--report: %w", err)
	}
	fmt.Fprintln(os.Stderr, "\nWrote", terminal.Printable(s.report))
	return err
}
