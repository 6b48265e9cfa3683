package report

import (
	"encoding/xml"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

const hostile = "</svg><script>alert(1)</script>\"'&\x1b[2J\u202e\r\n"

func hostileSession() result.Session {
	points := []result.Point{{At: 0, Value: 0}, {At: 900, Value: 1_000_000}}
	return result.Session{
		Scenario:    "storm",
		Description: hostile,
		Parameters:  result.Parameters{Prefix: hostile, Endpoints: []string{hostile}},
		Versions:    result.Versions{EtcdServer: hostile},
		Runs: []result.Run{{
			Client: result.Stock, Transport: result.InProcess, Verdict: result.Hung, Reason: strings.Repeat(hostile, 5),
			Open: new(result.Millis(999_000)), Lost: 120_000,
			Delivery: result.Latency{Count: 1, P50: 1, Max: 1, Waiting: 600_000},
			Timeline: result.Timeline{End: 6000, HungAt: new(result.Millis(1000)), Delivery: points, Watchers: points},
		}, {
			Client: result.Watchstream, Transport: result.InProcess, Verdict: result.Error, Notes: []string{hostile},
		}},
	}
}

func TestUsersTextStaysText(t *testing.T) {
	for name, render := range map[string]func(io.Writer, result.Session) error{
		"page": Page, "chart": Chart,
		"table": func(w io.Writer, s result.Session) error { return Table(w, s, false) },
	} {
		var out strings.Builder
		require.NoError(t, render(&out, hostileSession()))
		require.Contains(t, out.String(), "alert(1)", name)
		require.False(t, strings.ContainsAny(out.String(), "\x1b\u202e\r"), name)
		if name != "table" {
			require.NotContains(t, out.String(), "<script", name)
		}
	}
}

func TestTheTableFitsAndShowsAHangAsALowerBound(t *testing.T) {
	var out strings.Builder
	require.NoError(t, Table(&out, hostileSession(), false))
	for line := range strings.Lines(out.String()) {
		require.LessOrEqual(t, len(line), columns+1, line)
	}
	require.Regexp(t, `stock +inprocess +999.0s +- +- +>600.0s +- +never +120,000 +0 +HUNG`, out.String())
}

func TestTheChartIsWellFormedEvenForARunWithoutData(t *testing.T) {
	var out strings.Builder
	require.NoError(t, Chart(&out, hostileSession()))
	require.NotRegexp(t, `NaN|Inf|ZgotmplZ`, out.String())
	for decoder := xml.NewDecoder(strings.NewReader(out.String())); ; {
		_, err := decoder.Token()
		if errors.Is(err, io.EOF) {
			return
		}
		require.NoError(t, err)
	}
}

func TestThePageRefersToNothingElse(t *testing.T) {
	var out strings.Builder
	require.NoError(t, Page(&out, hostileSession()))
	require.NotRegexp(t, `\b(src|href)=|url\(|@import`, out.String())
}

func TestAFleetHasItsOwnColumnsAndShowsSilenceAsALowerBound(t *testing.T) {
	s := result.Session{Parameters: result.Parameters{Clients: 1000}, Runs: []result.Run{{
		Client: result.Stock, Verdict: result.Fail, Open: new(result.Millis(70_000)),
		Fleet: &result.Fleet{
			Open: &result.Phase{Logins: 2000, Took: 70_000}, Quiet: &result.Phase{Logins: 1, Took: 3000}, IdleRate: new(0.25),
			Drop: &result.Phase{Logins: 10_003, Took: 7900}, Partition: &result.Phase{Logins: 2, Took: 600_000, Hit: 90, Silent: 84},
		},
	}, {Client: result.Watchstream, Verdict: result.Error}}}

	var table, page strings.Builder
	require.NoError(t, Table(&table, s, false))
	for line := range strings.Lines(table.String()) {
		require.LessOrEqual(t, len(line), columns+1, line)
	}
	require.Regexp(t, `stock +70.0s +2,000 +1 +10,003 +2 +0.25 +7.9s +>600.0s +84 +0 +FAIL\nwatchstream( +-){10} +ERROR`, table.String())
	require.NoError(t, Page(&page, s))
	require.Contains(t, strings.ReplaceAll(page.String(), "</td><td>", " "), "FAIL 70.0s 2,000 1 10,003 2 0.25 7.9s &gt;600.0s 84 0</td>")
	require.Contains(t, page.String(), "Logins so far")
}

func TestTheChartNamesEveryFaultHoweverClose(t *testing.T) {
	names := []string{"blackhole other", "partition", "drop", "lag other", "restart"}
	run := result.Run{Timeline: result.Timeline{End: 60_000}}
	for i := range 4 * len(names) {
		run.Timeline.Marks = append(run.Timeline.Marks, result.Mark{At: result.Millis(100 * i), Label: names[i%len(names)]})
	}
	for _, render := range []func(io.Writer, result.Session) error{Page, Chart} {
		var out strings.Builder
		require.NoError(t, render(&out, result.Session{Runs: []result.Run{run}}))
		for _, name := range names {
			require.Contains(t, out.String(), ">"+name+"</text>")
		}
		require.Equal(t, len(run.Timeline.Marks), strings.Count(out.String(), "<circle"))
	}
	p := panels([]result.Run{run})[0]
	require.Less(t, p.Lanes[len(names)-1].Y, p.Height, "the last lane is cut off")
}

func TestAPassWithASilenceIsNotAPlainPass(t *testing.T) {
	s := result.Session{Runs: []result.Run{
		{Client: result.Stock, Verdict: result.Pass, Silences: []result.Silence{{Fault: "blackhole", Length: 12_000}}},
		{Client: result.Watchstream, Verdict: result.Pass},
	}}
	var table, page, chart strings.Builder
	require.NoError(t, errors.Join(Table(&table, s, false), Page(&page, s), Chart(&chart, s)))
	require.Regexp(t, `stock .* PASS\*\nwatchstream .* PASS\n`, table.String())
	require.Contains(t, table.String(), "blackhole (12.0s)")
	require.Contains(t, page.String(), "blackhole (12.0s)")
	require.Equal(t, 1, strings.Count(page.String(), ">PASS, but silent</td>"))
	require.Equal(t, 1, strings.Count(chart.String(), ">PASS, but silent</text>"))
}
