package health

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestLowQuorumReadsEndAStreamOnlyIfItsMemberHasLostTheRevisionToo(t *testing.T) {
	for local, ends := range map[int64]bool{10: false, 9: true} {
		b := newBench("a")
		b.streamOnA().Head = local
		b.answers["a"] = well(1, local)
		b.quorumRevisions = slices.Repeat([]int64{9}, 2*Witnesses)
		b.run(time.Minute)
		require.Empty(t, b.quorumRevisions)
		require.Equal(t, ends, b.ordered(End), "with the member at revision %d", local)
	}
}

// etcd may write a line to its log for each.
func TestAuditsThatAreRefusedComeLessOften(t *testing.T) {
	audits := func(outcome Outcome) int {
		const plenty = 1000
		b := newBench("a")
		b.streamOnA()
		b.answers["a"] = Answer{Outcome: outcome, Took: time.Millisecond}
		b.quorumRevisions = make([]int64, plenty)
		b.run(10 * time.Minute)
		return plenty - len(b.quorumRevisions)
	}
	refused := audits(Refused)
	require.Greater(t, refused, 2, "the user may be given the permission")
	require.Less(t, refused, audits(Answered)/2)
}
