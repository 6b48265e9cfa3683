package compare

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// A plain run has these seeds, whose schedules are short enough for the race detector.
const (
	defaultFirstSeed = 42
	defaultSeeds     = 2
)

var writtenSchedules = map[string]schedule{
	"locks wait for a held store": {steps: []step{
		{at: time.Second, lasts: 6 * time.Second, action: holdStore, on: home},
		{at: 1100 * time.Millisecond, action: lockNames},
	}},
	"writes wait for a paused link": {steps: []step{
		{at: 750 * time.Millisecond, lasts: 2 * time.Second, action: makeCalls},
		{at: time.Second, lasts: 6 * time.Second, action: pauseLink, on: home},
	}},
	"quiet keys outlive the busy prefix around them": {steps: []step{
		{at: time.Second, lasts: 500 * time.Millisecond, action: pauseLink, on: home},
		{at: 1010 * time.Millisecond, action: flood, writes: floodWrites},
		{at: 1020 * time.Millisecond, action: compact},
	}},
	"a partition passes after a compaction": {steps: []step{
		{at: 2 * time.Second, lasts: 6 * time.Second, action: partition, on: home},
		{at: 3 * time.Second, action: compact},
	}},
	"a long pause follows a compaction": {steps: []step{
		{at: 2 * time.Second, action: compact},
		{at: 2100 * time.Millisecond, lasts: 16 * time.Second, action: pauseLink, on: home},
	}},
	"a pause finds the token expired": {tokens: jwtTokens, steps: []step{
		{at: 2 * time.Second, action: compact},
		{at: 12 * time.Second, lasts: 5 * time.Second, action: pauseLink, on: home},
	}},
	"the password changes during a pause": {tokens: simpleTokens, steps: []step{
		{at: time.Second, lasts: 5 * time.Second, action: pauseLink, on: home},
		{at: 3 * time.Second, lasts: 3 * time.Second, action: changePassword},
	}},
	"only a held store still accepts the token of a lease": {tokens: simpleTokens, steps: []step{
		{at: 9 * time.Second, lasts: 2 * time.Second, action: makeCalls},
		{at: 10 * time.Second, lasts: 14 * time.Second, action: holdStore, on: home},
	}},
	"the token of a lease expires behind a flood": {tokens: jwtTokens, steps: []step{
		{at: 6050 * time.Millisecond, lasts: 4 * time.Second, action: makeCalls},
		{at: 6800 * time.Millisecond, lasts: 11 * time.Second, action: slowLink, on: home},
		{at: 6810 * time.Millisecond, action: flood, writes: floodWrites},
	}},
	"a restored cluster passes its old revision": {steps: []step{
		{at: 0, action: snapshot},
		{at: 6 * time.Second, lasts: 4 * time.Second, action: pauseLink, on: home},
		{at: 6 * time.Second, lasts: 4 * time.Second, action: pauseLink, on: follower},
		{at: 6 * time.Second, lasts: 4 * time.Second, action: pauseLink, on: leader},
		{at: 6100 * time.Millisecond, action: restore},
		{at: 6200 * time.Millisecond, action: writeIdleKey},
		{at: 6300 * time.Millisecond, action: flood, writes: 40},
	}},
	"a large read arrives over slow links": {steps: []step{
		{at: time.Second, lasts: 10 * time.Second, action: slowLink, on: home},
		{at: time.Second, lasts: 10 * time.Second, action: slowLink, on: follower},
		{at: time.Second, lasts: 10 * time.Second, action: slowLink, on: leader},
		{at: 1100 * time.Millisecond, action: readLarge},
	}},
}

func TestLongWrittenSchedulesAreNoWorseThanStock(t *testing.T) {
	for name, s := range writtenSchedules {
		t.Run(name, func(t *testing.T) { compare(t, s, replayTest(t)) })
	}
}

func TestLongSeedsAreNoWorseThanStock(t *testing.T) {
	first, count := numberIn(t, "COMPARE_FROM", defaultFirstSeed), uint64(defaultSeeds)
	limit := time.Duration(math.MaxInt64)
	if text := os.Getenv("COMPARE_FOR"); text != "" {
		var err error
		limit, err = time.ParseDuration(text)
		require.NoError(t, err, "COMPARE_FOR")
		count = math.MaxUint64
	}
	count = numberIn(t, "COMPARE_SEEDS", count)
	if os.Getenv("SEED") != "" {
		first, count = numberIn(t, "SEED", 0), 1
		t.Logf("The schedule:\n%v", scheduleOf(first))
	}

	var ran uint64
	for began := time.Now(); ran < count && time.Since(began) < limit; ran++ {
		seed := first + ran
		replay := fmt.Sprintf("SEED=%d %s", seed, replayTest(t))
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { compare(t, scheduleOf(seed), replay) })
	}
	require.Positive(t, ran, "the number of seeds that ran")
	t.Logf("Ran %d seeds from %d.", ran, first)
}

// compare plays a schedule, and fails the test for each finding.
func compare(t *testing.T, s schedule, replay string) {
	// Deferred, this also speaks for a run that fails before its verdict.
	defer func() {
		if t.Failed() {
			t.Logf("The schedule:\n%v\nReplay it with: %s", s, replay)
		}
	}()
	var findings []string
	synctest.Test(t, func(t *testing.T) {
		for _, f := range play(t, s).verdict() {
			findings = append(findings, f.String())
		}
	})
	if len(findings) > 0 {
		t.Errorf("Worse than stock:\n%s", strings.Join(findings, "\n"))
	}
}

func replayTest(t *testing.T) string {
	return fmt.Sprintf("go test -count 5 -run '%s' ./watchstream/internal/tests/compare", t.Name())
}

func numberIn(t *testing.T, variable string, fallback uint64) uint64 {
	text := os.Getenv(variable)
	if text == "" {
		return fallback
	}
	n, err := strconv.ParseUint(text, 10, 64)
	require.NoError(t, err, variable)
	return n
}
