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
}

func TestWrittenSchedulesAreNoWorseThanStock(t *testing.T) {
	for name, s := range writtenSchedules {
		t.Run(name, func(t *testing.T) { compare(t, s, replayTest(t)) })
	}
}

func TestSeedsAreNoWorseThanStock(t *testing.T) {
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

// compare plays a schedule, and fails the test for each finding that is not expected. It returns them all.
func compare(t *testing.T, s schedule, replay string) (findings []finding) {
	// Deferred, this also speaks for a run that fails before its verdict.
	defer func() {
		if t.Failed() {
			t.Logf("The schedule:\n%v\nReplay it with: %s", s, replay)
		}
	}()
	synctest.Test(t, func(t *testing.T) { findings = play(t, s).verdict() })

	var unexpected []string
	for _, f := range findings {
		if !isExpected(s, f) {
			unexpected = append(unexpected, f.String())
		}
	}
	if len(unexpected) > 0 {
		t.Errorf("Worse than stock:\n%s", strings.Join(unexpected, "\n"))
	}
	return findings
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
