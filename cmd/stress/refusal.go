package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

// An argument that is not understood may be a password, so no error repeats one.
// The errors here name only flags that stress itself defines.

// flagError replaces pflag's errors, which quote what they could not parse.
func flagError(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%s: see %s --help", flagFault(cmd.Root(), err), cmd.CommandPath())
}

func flagFault(root *cobra.Command, err error) string {
	if e, ok := errors.AsType[*pflag.NotExistError](err); ok && e.GetSpecifiedShortnames() == "" {
		for _, cmd := range root.Commands() {
			if flag := cmd.Flags().Lookup(e.GetSpecifiedName()); flag != nil {
				return "unknown flag: --" + flag.Name + " is for other scenarios"
			}
		}
	}
	return terminal.FlagFault(err)
}

// checkSwallowed catches a flag that was left without its value, and so took the
// credentials after it for a name that errors and reports would show.
func checkSwallowed(set *pflag.FlagSet) (err error) {
	set.Visit(func(flag *pflag.Flag) {
		value := flag.Value.String()
		if flag.Name != "password" && (strings.HasPrefix(value, "--password=") || strings.HasPrefix(value, "--user=")) {
			err = fmt.Errorf("--%s needs a value", flag.Name)
		}
	})
	return err
}
