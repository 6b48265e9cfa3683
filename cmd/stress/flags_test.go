package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

func TestABadArgumentGetsOneLineThatNamesIt(t *testing.T) {
	t.Parallel()
	address, connections := listen(t, hangUp)
	missing := filepath.Join(t.TempDir(), "missing", "file")
	for line, cause := range map[string]string{
		"--watches -1":                      "--watches must be from 1 to 1,000,000, not -1",
		"--watches 0":                       "--watches must be",
		"--watches 1000001":                 "--watches must be",
		"--watches many":                    "--watches takes a whole number",
		"--watches 5 --keys 6":              "--keys must be",
		"churn --duration -1s":              "--duration must be from 1s to 1h",
		"slow --mib 99999":                  "--mib must be",
		"fanout --seed 1":                   "unknown flag: --seed",
		"--client ours":                     "both, stock or watchstream",
		"kill --transport tcp":              "--transport must be inprocess",
		"-w yaml":                           "table or json",
		"--prefix=":                         "--prefix must be",
		"--report FILE":                     "--report: open",
		"strom":                             "choose from storm, kill",
		"storm kill":                        "one scenario runs at a time",
		"--user alice":                      "--user needs --endpoints",
		"-password=secret":                  "two dashes",
		"chaos --endpoints HOST":            "chaos needs the embedded server",
		"fleet --endpoints HOST":            "fleet needs the embedded server",
		"fleet --clients 1001":              "--clients must be from 1 to 1,000",
		"fleet --transport inprocess":       "--transport must be tcp",
		"kill --endpoints HOST":             "kill needs the embedded server",
		"slow --endpoints HOST":             "slow needs the embedded server",
		"--endpoints HOST --cacert FILE":    "--cacert: open",
		"--endpoints HOST --user alice":     "needs a password",
		"--endpoints HOST --dial-timeout 0": "must be positive",
		"--endpoints a:secret@HOST":         "cannot hold credentials",
		"--endpoints \x1b[2JHOST":           "endpoint 1 is not host:port",

		"check --cluster":           "--cluster needs --endpoints",
		"check --every 1ms":         "--every must be from 1s to 1h",
		"check --metrics-addr HOST": "--metrics-addr needs --every",
		"check --endpoints HOST --every 1s --metrics-addr HOST": "--metrics-addr: listen",

		"--endpoints HOST --transport inprocess":              "needs the embedded server",
		"--endpoints HOST --user a:secret --password secret2": "not in both",
	} {
		t.Run(line, func(t *testing.T) {
			args := strings.Fields(line)
			for i := range args {
				args[i] = strings.NewReplacer("HOST", address, "FILE", missing).Replace(args[i])
			}
			in := stress(t, terminal.BadArguments, args...)
			in.refusal(t, cause)
			require.NotContains(t, in.stderr.String(), "secret")
		})
	}
	require.Zero(t, connections.Load())
}

func TestAnArgumentThatIsNotUnderstoodIsNeverRepeated(t *testing.T) {
	t.Parallel()
	address, connections := listen(t, hangUp)
	for line, cause := range map[string]string{
		"--user alice Zq9":                       "stray argument",
		"-- --Zq9":                               "stray argument",
		"churn --user alice Zq9":                 "takes only flags",
		"--passwordZq9":                          "unknown flag",
		"---Zq9":                                 "unknown flag",
		"-Zq9":                                   "two dashes",
		"-wZq9":                                  "table or json",
		"--version=Zq9":                          "--version takes no value",
		"--watches --password=Zq9":               "--watches takes a whole number",
		"--hang-timeout Zq9":                     "--hang-timeout takes a duration",
		"--client Zq9":                           "--client must be",
		"--endpoints HOST,Zq9":                   "endpoint 2 is not",
		"--endpoints HOST --user --password=Zq9": "--user needs a value",
		"--endpoints HOST --cacert --user=a:Zq9": "--cacert needs a value",
	} {
		t.Run(line, func(t *testing.T) {
			in := stress(t, terminal.BadArguments, strings.Fields(strings.ReplaceAll(line, "HOST", address))...)
			require.NotContains(t, in.stderr.String(), "Z")
			in.refusal(t, cause)
		})
	}
	require.Zero(t, connections.Load())
}

func TestASessionThatFailsLeavesTheOldReport(t *testing.T) {
	t.Parallel()
	address, _ := listen(t, hangUp)
	old, fresh := filepath.Join(t.TempDir(), "old.html"), filepath.Join(t.TempDir(), "new.html")
	require.NoError(t, os.WriteFile(old, []byte("old"), 0o600))
	stress(t, terminal.NoConnection, "--endpoints", address, "--report", old)
	stress(t, terminal.NoConnection, "--endpoints", address, "--report", fresh)
	text, err := os.ReadFile(old)
	require.NoError(t, err)
	require.Equal(t, "old", string(text))
	require.NoFileExists(t, fresh)
}

func TestHelpFitsTheTerminalAndTheManualHasEveryFlag(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile("../../docs/stress.md")
	require.NoError(t, err)
	for _, cmd := range newRootCommand().Commands() {
		for line := range strings.Lines(stress(t, 0, cmd.Name(), "--help").stdout.String()) {
			require.LessOrEqual(t, len(line), 101, line)
			if words := strings.Fields(line); len(words) > 0 && strings.HasPrefix(words[0], "--") {
				require.True(t, strings.Contains(string(manual), "`"+words[0]), "the manual lacks %s", words[0])
			}
		}
	}
	require.Contains(t, stress(t, 0, "--help").stdout.String(), "1 to 1,000,000")
	require.Regexp(t, `^stress .*etcd 3\.\d+\.\d+`, stress(t, 0, "--version").stdout.String())
}
