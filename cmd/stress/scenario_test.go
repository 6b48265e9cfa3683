package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// skipIfShort is for the tests whose names begin with TestLoad, and no others.
func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("a load test")
	}
}

func peak(points []result.Point) (highest float64) {
	for _, p := range points {
		highest = max(highest, p.Value)
	}
	return highest
}

func TestLoadWithFiveWatchesEverybodyPasses(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	in := stress(t, 0, "--watches", "5", "-w", "json")
	require.Empty(t, in.stderr.String())
	s := in.session(t)
	require.True(t, s.Passed)
	require.Equal(t, []string{
		"stock, inprocess: pass", "watchstream, inprocess: pass", "stock, tcp: pass", "watchstream, tcp: pass",
	}, verdicts(s))
	for _, run := range s.Runs {
		require.NotNil(t, run.Open)
		require.NotNil(t, run.Clean)
		require.Positive(t, run.Delivery.Count)
		require.Positive(t, run.NewWatch.Count)
		require.GreaterOrEqual(t, peak(run.Timeline.Watchers), 6.0)
	}
}

func TestLoadAStormHangsTheStockClientAndNotTheNextRun(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	page := filepath.Join(t.TempDir(), "page.html")
	s := stress(t, 0, "--watches", "3000", "--transport", "inprocess", "--hang-timeout", "2s", "-w", "json", "--report", page).session(t)
	require.Equal(t, []string{"stock, inprocess: hung", "watchstream, inprocess: pass"}, verdicts(s))

	stock := s.Runs[0]
	require.Nil(t, stock.Clean)
	require.Positive(t, stock.Lost)
	require.GreaterOrEqual(t, stock.Delivery.Waiting, s.Parameters.HangTimeout)
	waits := map[string]string{}
	for _, g := range stock.Goroutines {
		waits[g.Function] = g.WaitsIn
	}
	require.Equal(t, "Send", waits["watchGRPCStream.run"])
	require.Equal(t, "Send", waits["serverWatchStream.sendLoop"])
	require.Less(t, peak(s.Runs[1].Timeline.Watchers), 3010.0, "the hung run's watchers were counted")

	html, err := os.ReadFile(page)
	require.NoError(t, err)
	require.Equal(t, 1, strings.Count(string(html), ">hung</text>"))
	require.Equal(t, 2, strings.Count(string(html), ">cancel</text>"))
}

func TestLoadAloneTheStockClientDecidesTheExitCode(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	in := stress(t, terminal.Failed, "--watches", "3000", "--client", "stock", "--transport", "inprocess", "--hang-timeout", "1s")
	require.Contains(t, in.stdout.String(), "HUNG")
	require.NotContains(t, in.stdout.String()+in.stderr.String(), "\x1b")
	for line := range strings.Lines(in.stdout.String()) {
		require.LessOrEqual(t, len(line), 101, line)
	}
}

func TestLoadAKilledProcessHangsOnlyAGatewayOnTheStockClient(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	s := stress(t, 0, "kill", "--watches", "2000", "--hang-timeout", "2s", "-w", "json").session(t)
	require.Equal(t, []string{"stock, inprocess: hung", "watchstream, inprocess: pass"}, verdicts(s))
	require.Greater(t, peak(s.Runs[1].Timeline.Watchers), 2000.0)
}

func TestLoadAfterAReconnectOnlyTheStockClientReplaysAWrite(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	s := stress(t, 0, "reconnect", "--watches", "20", "--keys", "7", "--drops", "2", "-w", "json").session(t)
	require.Equal(t, []string{"stock, tcp: fail", "watchstream, tcp: pass"}, verdicts(s))
	require.Positive(t, s.Runs[0].Repeated)
	require.Contains(t, s.Runs[0].Reason, "before the watch's start")
}

func TestLoadBothClientsPassTheGentleScenarios(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, line := range []string{
		"storm --watches 10 --keys 1 --transport tcp",
		"churn --watches 20 --rate 100 --duration 1s --transport tcp",
		"fanout --watches 50 --duration 1s --transport inprocess",
		"slow --mib 2 --transport inprocess",
	} {
		t.Run(line, func(t *testing.T) {
			t.Parallel()
			s := stress(t, 0, strings.Fields(line+" -w json")...).session(t)
			require.Len(t, s.Runs, 2)
			for _, run := range s.Runs {
				require.Equal(t, result.Pass, run.Verdict, run.Reason)
				require.Greater(t, run.Delivered, max(s.Parameters.Watches, 16*s.Parameters.MiB))
			}
		})
	}
}

func TestLoadWatchstreamPassesChaos(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	s := stress(t, 0, "chaos", "--watches", "20", "--duration", "4s", "--client", "watchstream", "-w", "json").session(t)
	require.Equal(t, []string{"watchstream, tcp: pass"}, verdicts(s))
	require.NotEmpty(t, s.Runs[0].Timeline.Marks)
}

func TestLoadWatchstreamPassesChaosWithAStandby(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	s := stress(t, 0, "chaos", "--standby", "--watches", "20", "--duration", "4s", "--client", "watchstream", "-w", "json").session(t)
	require.Equal(t, []string{"watchstream, tcp: pass"}, verdicts(s))
	require.True(t, s.Parameters.Standby)
	require.Contains(t, s.Description, "with a standby")
	require.GreaterOrEqual(t, peak(s.Runs[0].Timeline.Watchers), 2.0*20)
}

func TestLoadUnderASharedPrefixTheServerHasOneWatcher(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	for _, args := range [][]string{{"storm"}, {"reconnect", "--drops", "1"}} {
		s := stress(t, 0, append(args, "--shared-prefix", "--watches", "100", "--client", "watchstream", "-w", "json")...).session(t)
		require.True(t, s.Parameters.SharedPrefix)
		for _, run := range s.Runs {
			require.Contains(t, []float64{1, 2, 3}, peak(run.Timeline.Watchers), "one, and a probe's that opened during a drop")
		}
	}
}
