package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/check"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/report"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest"
)

const checkOverview = `Check that watches work at each endpoint, be it a member, a proxy or a load balancer.

It is safe on production: it writes five small keys under --prefix and a lease, removes them,
and with the default timeouts ends within 15 s. Without --endpoints it shows itself on an
embedded cluster, in which it breaks one member.`

const checkExamples = `  stress check --endpoints a:2379,b:2379,lb:2379
  stress check --endpoints a:2379 --cluster --every 10s --metrics-addr 127.0.0.1:9379`

// A checkCommand is the command line of "stress check".
type checkCommand struct {
	flags
	wholeCluster bool
	every        time.Duration
	metricsAddr  string
}

func newCheckCommand() *cobra.Command {
	var c checkCommand
	cmd := &cobra.Command{
		Use:     "check",
		Short:   "Check that watches work at each endpoint of a cluster, without loading it",
		Long:    checkOverview,
		Example: checkExamples,
		Args:    onlyFlags,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := c.validate(cmd.Flags()); err != nil {
				return err
			}
			return c.run(cmd.Context())
		},
	}
	c.register(cmd.Flags())
	return cmd
}

func (c *checkCommand) register(set *pflag.FlagSet) {
	set.SortFlags = false
	c.cluster.register(set, "check each of this `list` of host:port", false)
	set.BoolVar(&c.wholeCluster, "cluster", false, "check the members that the endpoints list, in their place")
	set.DurationVar(&c.every, "every", 0, "keep checking at this interval, 1s to 1h")
	set.StringVar(&c.metricsAddr, "metrics-addr", "", "with --every, serve /metrics at this `host:port`")
	c.limits = append(c.limits, func() error {
		switch {
		case set.Changed("every") && (c.every < time.Second || c.every > time.Hour):
			return fmt.Errorf("--every must be from 1s to 1h, not %v", c.every)
		case set.Changed("metrics-addr") && c.metricsAddr == "":
			return errors.New("--metrics-addr needs a host:port")
		case c.metricsAddr != "" && c.every == 0:
			return errors.New("--metrics-addr needs --every")
		case c.wholeCluster && !c.cluster.given():
			return errors.New("--cluster needs --endpoints on the command line")
		default:
			return nil
		}
	})
	c.registerCommon(set, "prefix of every key written")
}

func (c *checkCommand) run(ctx context.Context) (err error) {
	checker := &check.Checker{Target: c.cluster.target, Prefix: c.parameters.Prefix, Cluster: c.wholeCluster}
	description := "at each endpoint by itself, watch a few writes, then ask for their history and for progress."
	if c.cluster.given() {
		if checker.Target, err = c.cluster.config(ctx); err != nil {
			return err
		}
		c.parameters.Endpoints = checker.Target.Endpoints
	} else {
		if err := c.cluster.checkUnused(); err != nil {
			return err
		}
		cluster, err := embedtest.New(embedtest.WithMembers(3))
		if err != nil {
			return terminal.Exit(terminal.Failed, err)
		}
		defer func() { _ = cluster.Close() }()
		broken := cluster.Member(2)
		broken.Lag(24 * time.Hour)
		checker.Target.Endpoints = cluster.Endpoints()
		description = fmt.Sprintf("a demonstration on an embedded cluster, in which %s has been made to lag. Give --endpoints to check your own.", broken.Endpoint())
		if isTerminal(os.Stderr) {
			fmt.Fprintln(os.Stderr, "Checking an embedded cluster with one broken member...")
		}
	}

	once := func() result.Session {
		s := newResults("check", description, c.parameters)
		s.Check = new(checker.Run(ctx))
		s.Passed, s.Versions.EtcdServer = s.Check.Passed(), serverVersion(*s.Check)
		return s
	}
	if c.every > 0 {
		return c.runCanary(ctx, once)
	}
	s := once()
	if ctx.Err() != nil {
		return errInterrupted
	}
	if err := c.output.publish(s); err != nil {
		return terminal.Exit(terminal.Failed, err)
	}
	return judgeCheck(*s.Check)
}

// serverVersion is that of the first endpoint to give one.
func serverVersion(found result.Check) string {
	for _, e := range found.Endpoints {
		if e.Version != "" {
			return e.Version
		}
	}
	return "unknown"
}

// judgeCheck gives the exit codes that the same faults have in the other scenarios.
func judgeCheck(found result.Check) error {
	if found.Passed() {
		return nil
	}
	allFailOf := func(causes ...result.Cause) bool {
		return found.Count(result.Fail) > 0 && !slices.ContainsFunc(found.Endpoints, func(e result.Endpoint) bool {
			return e.Verdict != result.Skipped && !slices.Contains(causes, e.Cause)
		})
	}
	code := terminal.Failed
	switch {
	case allFailOf(result.Unreachable, result.Silent, result.Certificate, result.Login):
		code = terminal.NoConnection
	case allFailOf(result.Permission):
		code = terminal.BadArguments
	}
	return terminal.Exit(code, errors.New(report.Summary(found)))
}
