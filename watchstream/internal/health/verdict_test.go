package health

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// When a pause of the whole cluster ends, some member is always the first to answer.
func TestAMemberThatHasJustRecoveredGetsNoOtherShunned(t *testing.T) {
	b := newBench("a", "b")
	b.run(timeout)
	clear(b.answers)
	b.run(3 * timeout)
	b.answers["b"] = well(1, 10)
	b.run(timeout / 2)
	require.Empty(t, b.route.Shunned)
	b.run(timeout)
	require.Equal(t, map[ID]Symptom{"a": Silent}, b.route.Shunned)
}

func TestASlowMemberGetsASilentOneShunnedOnlyAfterFarLongerThanItTakesItself(t *testing.T) {
	const took = 2 * timeout
	b := newBench("a", "b")
	b.run(timeout)
	slow := well(1, 10)
	slow.Took = took
	b.answers = map[ID]Answer{"b": slow}
	b.run(4 * took)
	require.Empty(t, b.route.Shunned)
	b.run(4 * took)
	require.Equal(t, map[ID]Symptom{"a": Silent}, b.route.Shunned)
}
