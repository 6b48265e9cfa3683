package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/scenario"
)

const overview = `stress puts etcd's stock watch client and watchstream under the same load, checks every
event against what was written, and prints the two side by side.

It starts an etcd of its own, unless --endpoints is on the command line. Only then does it
read ETCDCTL_CACERT and the like. It writes only under --prefix, and removes what it wrote.

Exit status: 0 if watchstream passed (with --client stock, if stock did), 1 if not,
2 for no connection, 128 for bad arguments, 130 if interrupted.`

const examples = `  stress                                  the cancel storm, on an embedded etcd
  stress --report storm.html              the same, with charts to pass on
  stress chaos --seed 42 --duration 1m
  stress --endpoints staging:2379 --cacert ca.pem --user alice
  stress check --endpoints a:2379,b:2379  do watches work right now? (safe on production)`

// newRootCommand returns the default scenario's command, with all scenarios under it.
func newRootCommand() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := newScenarioCommand(scenario.All[0])
	root.Use, root.Long, root.Example = "stress [scenario]", overview, examples
	root.Version = versionLine()
	root.SetVersionTemplate("stress {{.Version}}\n")
	root.Flags().Bool("version", false, "print the versions of stress, etcd and Go")
	root.CompletionOptions.DisableDefaultCmd = true
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(flagError)
	root.SetUsageTemplate(strings.NewReplacer(
		"Available Commands:", "Scenarios:",
		"[command]", "[scenario]",
		"about a command", "about a scenario",
		"{{.UseLine}}{{end}}{{if .HasAvailableSubCommands}}\n  {{.CommandPath}} [command]{{end}}", "{{.UseLine}}{{end}}",
		`(or .IsAvailableCommand (eq .Name "help"))`, ".IsAvailableCommand",
		".LocalFlags.FlagUsages ", ".LocalFlags.FlagUsagesWrapped 100 ",
	).Replace(root.UsageTemplate()))

	for _, s := range scenario.All {
		root.AddCommand(newScenarioCommand(s))
	}
	root.AddCommand(newCheckCommand())
	var names []string
	for _, cmd := range root.Commands() {
		names = append(names, cmd.Name())
	}
	root.Args = func(_ *cobra.Command, args []string) error {
		if len(args) > 0 {
			return fmt.Errorf("unknown scenario or stray argument, not shown in case it is a password: choose from %s", strings.Join(names, ", "))
		}
		return nil
	}
	return root
}

func newScenarioCommand(s scenario.Scenario) *cobra.Command {
	var f flags
	cmd := &cobra.Command{
		Use:   s.Name,
		Short: s.Summary,
		Long:  s.Summary + ".",
		Args:  onlyFlags,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.validate(cmd.Flags()); err != nil {
				return err
			}
			session, err := f.session(cmd.Context(), s)
			if err != nil {
				return err
			}
			return session.run(cmd.Context())
		},
	}
	if s.NeedsEmbedded != "" {
		cmd.Long += "\n\nIt needs the embedded server:\n" + s.NeedsEmbedded + "."
	}
	f.register(cmd.Flags(), s)
	return cmd
}

func onlyFlags(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("%s takes only flags, and one scenario runs at a time: see stress %[1]s --help", cmd.Name())
	}
	return nil
}
