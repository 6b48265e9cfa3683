package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/pflag"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/scenario"
)

const (
	both           = "both"
	defaultPrefix  = "/watchstream-stress/"
	maxPrefixBytes = 256
)

// flags holds one command line.
type flags struct {
	parameters            result.Parameters
	duration, hangTimeout time.Duration
	client, transport     string
	output                output
	cluster               clusterFlags

	// limits holds a check for each flag that has any.
	limits []func() error
}

// register offers only the sizes that s takes.
func (f *flags) register(set *pflag.FlagSet, s scenario.Scenario) {
	set.SortFlags = false
	p, defaults := &f.parameters, s.Defaults
	f.size(set, &p.Clients, "clients", defaults.Clients, 1000, "clients to run, with one watch each")
	f.size(set, &p.Watches, "watches", defaults.Watches, s.MaxWatches, "watches to open")
	if s.TakesKeys {
		set.IntVar(&p.Keys, "keys", 0, "keys to spread them over, at most --watches (default one each)")
		f.limits = append(f.limits, func() error {
			if !set.Changed("keys") {
				p.Keys = p.Watches
			} else if p.Keys < 1 || p.Keys > p.Watches {
				return fmt.Errorf("--keys must be from 1 to --watches (%s), not %d", result.Number(p.Watches), p.Keys)
			}
			return nil
		})
	}
	if s.TakesSharedPrefix {
		set.BoolVar(&p.SharedPrefix, "shared-prefix", false, "have watchstream serve them all from one watch of their prefix")
	}
	if s.TakesStandby {
		set.BoolVar(&p.Standby, "standby", false, "have watchstream keep every watch on two members")
	}
	f.size(set, &p.Rate, "rate", defaults.Rate, 100_000, "watches to replace each second")
	f.size(set, &p.Drops, "drops", defaults.Drops, 100, "times to drop the connection")
	f.size(set, &p.MiB, "mib", defaults.MiB, 1024, "MiB to write while nobody reads")
	f.size(set, &p.Seed, "seed", defaults.Seed, math.MaxInt32, "seed of the faults")
	f.span(set, &f.duration, "duration", defaults.Duration.Duration(), time.Second, time.Hour, cmp.Or(s.DurationUsage, "length of each run's load"))
	f.span(set, &f.hangTimeout, "hang-timeout", defaults.HangTimeout.Duration(), time.Second, 10*time.Minute, "silence that counts as a hang")

	f.choice(set, &f.client, "client", "", []string{both, string(result.Stock), string(result.Watchstream)}, "client to run")
	transports := []string{string(s.Transports[0])}
	if len(s.Transports) > 1 {
		transports = []string{both, string(result.InProcess), string(result.TCP)}
	}
	f.choice(set, &f.transport, "transport", "", transports, "way to the server")
	f.registerCommon(set, "prefix of every key written, which must hold no keys")
	f.cluster.register(set, "load the real cluster at this `list` of host:port", s.NeedsEmbedded != "")
}

// registerCommon adds the flags that every scenario has.
func (f *flags) registerCommon(set *pflag.FlagSet, prefixUsage string) {
	p := &f.parameters
	f.choice(set, &f.output.format, "write-out", "w", []string{"table", "json"}, "output format")
	set.StringVar(&f.output.report, "report", "", "write an HTML page to `FILE`, or only its chart if FILE ends in .svg")
	set.StringVar(&p.Prefix, "prefix", defaultPrefix, prefixUsage)
	f.limits = append(f.limits, func() error {
		if p.Prefix == "" || len(p.Prefix) > maxPrefixBytes || !utf8.ValidString(p.Prefix) {
			return fmt.Errorf("--prefix must be 1 to %d bytes of UTF-8", maxPrefixBytes)
		}
		if set.Changed("report") && f.output.report == "" {
			return errors.New("--report needs the name of a file")
		}
		return nil
	})
}

// size adds a flag for a number from 1 to most, unless its default is zero.
func (f *flags) size(set *pflag.FlagSet, n *int, name string, byDefault, most int, usage string) {
	if byDefault == 0 {
		return
	}
	set.IntVar(n, name, byDefault, usage+", 1 to "+result.Number(most))
	f.limits = append(f.limits, func() error {
		if *n < 1 || *n > most {
			return fmt.Errorf("--%s must be from 1 to %s, not %d", name, result.Number(most), *n)
		}
		return nil
	})
}

// span is size for a duration.
func (f *flags) span(set *pflag.FlagSet, d *time.Duration, name string, byDefault, least, most time.Duration, usage string) {
	if byDefault == 0 {
		return
	}
	limits := strings.NewReplacer("h0m0s", "h", "m0s", "m").Replace(fmt.Sprintf("%v to %v", least, most))
	set.DurationVar(d, name, byDefault, usage+", "+limits)
	f.limits = append(f.limits, func() error {
		if *d < least || *d > most {
			return fmt.Errorf("--%s must be from %s, not %v", name, limits, *d)
		}
		return nil
	})
}

// choice adds a flag that takes one of values, by default the first.
func (f *flags) choice(set *pflag.FlagSet, value *string, name, shorthand string, values []string, usage string) {
	list := values[len(values)-1]
	if len(values) > 1 {
		list = strings.Join(values[:len(values)-1], ", ") + " or " + list
	}
	set.StringVarP(value, name, shorthand, values[0], usage+": "+list)
	f.limits = append(f.limits, func() error {
		// "both" means all that there are, and "simple" is etcdctl's default format.
		if len(values) == 1 && *value == both || name == "write-out" && *value == "simple" {
			*value = values[0]
		}
		if !slices.Contains(values, *value) {
			return fmt.Errorf("--%s must be %s", name, list)
		}
		return nil
	})
}

// validate checks each flag by itself.
func (f *flags) validate(set *pflag.FlagSet) error {
	if err := checkSwallowed(set); err != nil {
		return err
	}
	for _, check := range f.limits {
		if err := check(); err != nil {
			return err
		}
	}
	if f.output.report != "" {
		if err := checkWritable(f.output.report); err != nil {
			return fmt.Errorf("--report: %w", err)
		}
	}
	return nil
}

// session checks all else that can be checked without a server.
func (f *flags) session(ctx context.Context, s scenario.Scenario) (*session, error) {
	ses := &session{
		scenario:   s,
		parameters: f.parameters,
		clients:    selected(f.client, []result.Client{result.Stock, result.Watchstream}),
		transports: selected(f.transport, s.Transports),
		output:     f.output,
	}
	ses.parameters.Duration, ses.parameters.HangTimeout = result.InMillis(f.duration), result.InMillis(f.hangTimeout)
	if !f.cluster.given() {
		return ses, f.cluster.checkUnused()
	}

	switch {
	case s.NeedsEmbedded != "":
		return nil, fmt.Errorf("%s needs the embedded server, because %s: leave out --endpoints", s.Name, s.NeedsEmbedded)
	case f.transport == string(result.InProcess):
		return nil, errors.New("--transport inprocess needs the embedded server: leave out --endpoints")
	}
	config, err := f.cluster.config(ctx)
	if err != nil {
		return nil, err
	}
	ses.target, ses.parameters.Endpoints, ses.transports = &config, config.Endpoints, []result.Transport{result.TCP}
	return ses, nil
}

func selected[T ~string](value string, all []T) []T {
	if value == both {
		return all
	}
	return []T{T(value)}
}
