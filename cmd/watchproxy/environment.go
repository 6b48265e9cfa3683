package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	etcdflags "go.etcd.io/etcd/pkg/v3/flags"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

const variablePrefix = "WATCHPROXY"

// readEnvironment sets the flags that the command line has left alone. It returns the names of
// variables that have our prefix and no flag. Those are no error, because Kubernetes sets several
// for a service that is named watchproxy.
func readEnvironment(all *pflag.FlagSet) (unknown []string, err error) {
	set := pflag.NewFlagSet(all.Name(), pflag.ContinueOnError)
	var known []string
	all.VisitAll(func(flag *pflag.Flag) {
		known = append(known, etcdflags.FlagToEnv(variablePrefix, flag.Name))
		// An image may well record its version in WATCHPROXY_VERSION.
		if flag.Name != "version" {
			set.AddFlag(flag)
		}
	})
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, variablePrefix+"_") && !slices.Contains(known, name) {
			unknown = append(unknown, name)
		}
	}

	err = etcdflags.SetPflagsFromEnv(nil, variablePrefix, set)
	bad, ok := errors.AsType[*pflag.InvalidValueError](err)
	if !ok {
		return unknown, err
	}
	name := etcdflags.FlagToEnv(variablePrefix, bad.GetFlag().Name)
	if bad.GetFlag().Value.Type() == "bool" {
		return nil, fmt.Errorf("%s takes true or false", name)
	}
	return nil, fmt.Errorf("%s: %s", name, terminal.FlagFault(bad))
}
