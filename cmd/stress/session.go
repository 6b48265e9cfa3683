package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/report"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/scenario"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
)

var errInterrupted = terminal.Exit(terminal.Interrupted, errors.New("interrupted"))

// A session is a checked command line.
type session struct {
	scenario   scenario.Scenario
	parameters result.Parameters
	clients    []result.Client
	transports []result.Transport
	target     *target.Config // nil for an embedded server
	output     output
}

// newResults returns those of a session that starts now.
func newResults(name, description string, parameters result.Parameters) result.Session {
	return result.Session{
		Scenario:    name,
		Description: description,
		Started:     time.Now().UTC().Truncate(time.Second),
		Parameters:  parameters,
		Versions:    versions(),
	}
}

func (s *session) run(ctx context.Context) error {
	out := newResults(s.scenario.Name, s.scenario.Describe(s.parameters), s.parameters)
	err := s.measure(ctx, &out)
	if ctx.Err() != nil {
		return errInterrupted
	}
	if err != nil {
		return err
	}
	verdict := s.judge(out.Runs)
	out.Passed = verdict == nil
	if err := s.output.publish(out); err != nil {
		return terminal.Exit(terminal.Failed, err)
	}
	return verdict
}

// measure does the runs one after another, so that none takes processors from another.
func (s *session) measure(ctx context.Context, out *result.Session) error {
	spec := scenario.Spec{Scenario: s.scenario.Name, Parameters: s.parameters, Target: s.target}
	if s.target != nil {
		claim, err := target.Acquire(ctx, *s.target, s.parameters.Prefix)
		if errors.Is(err, target.ErrPrefix) {
			return err
		} else if err != nil {
			return terminal.Exit(terminal.NoConnection, err)
		}
		defer func() {
			if err := claim.Release(); err != nil {
				fmt.Fprintln(os.Stderr, "stress:", terminal.Printable(err.Error()))
			}
		}()
		spec.Lease, out.Versions.EtcdServer = claim.Lease, claim.ServerVersion
		s.announce(out.Description)
	}
	for _, spec.Transport = range s.transports {
		for _, spec.Client = range s.clients {
			if ctx.Err() == nil {
				out.Runs = append(out.Runs, s.runOne(ctx, spec, len(out.Runs)+1))
			}
		}
	}
	return nil
}

func (s *session) announce(load string) {
	fmt.Fprintln(os.Stderr, report.Paragraph("", fmt.Sprintf(
		"About to load %s with %s. Each will %s Probes add up to %d small writes and %d watches a second. "+
			"All keys are under %q and are removed at the end, also after Ctrl-C.",
		strings.Join(s.target.Endpoints, ", "), result.Count(len(s.clients), "run", "runs"), load,
		scenario.ProbeWrites, scenario.ProbeWrites/2, s.parameters.Prefix)))
}

func (s *session) runOne(ctx context.Context, spec scenario.Spec, number int) result.Run {
	if !isTerminal(os.Stderr) {
		return scenario.Run(ctx, spec, func(result.Progress) {})
	}
	title := fmt.Sprintf("%d/%d %s, %s", number, len(s.clients)*len(s.transports), spec.Client, spec.Transport)
	bar := report.NewBar(os.Stderr, title)
	defer bar.Clear()
	return scenario.Run(ctx, spec, bar.Show)
}

// judge goes by watchstream's runs, or by the stock client's if there are no others.
func (s *session) judge(runs []result.Run) error {
	decider := s.clients[len(s.clients)-1]
	for _, run := range runs {
		if run.Client == decider && run.Verdict != result.Pass {
			return terminal.Exit(terminal.Failed, fmt.Errorf("%s did not pass (%s: %s)", decider, run.Transport, run.Verdict))
		}
	}
	return nil
}
