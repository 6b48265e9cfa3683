package members

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
)

func TestTheVerdictOfASurvey(t *testing.T) {
	own, other := new(Link), new(Link)
	var (
		ownSick     = finding{link: own, same: true}
		ownHealthy  = finding{link: own, same: true, healthy: true}
		ownSlow     = finding{link: own, same: true, healthy: true, clogged: true}
		ownStuck    = finding{link: own, same: true, clogged: true}
		otherSick   = finding{link: other}
		otherWell   = finding{link: other, healthy: true}
		unreachable = finding{}
	)
	for name, tc := range map[string]struct {
		symptom  health.Symptom
		findings []finding
		want     Verdict
	}{
		"a dead connection prefers another member":     {health.Silent, []finding{ownHealthy, otherWell}, Verdict{Better: other}},
		"or else a new connection to its own":          {health.Silent, []finding{ownHealthy, otherSick}, Verdict{Better: own}},
		"or else whatever answers":                     {health.Silent, []finding{unreachable, otherSick}, Verdict{Better: other}},
		"a slow link stays":                            {health.Silent, []finding{ownSlow, otherWell}, Verdict{Unfounded: true}},
		"also in a cluster without a leader":           {health.Silent, []finding{ownStuck, otherSick}, Verdict{Unfounded: true}},
		"a member that is stuck is no slow link":       {health.Silent, []finding{ownStuck, otherWell}, Verdict{Better: other}},
		"a member that has caught up is kept":          {health.Behind, []finding{otherWell, ownHealthy}, Verdict{Unfounded: true}},
		"one that has not is left":                     {health.Behind, []finding{ownSick, otherWell}, Verdict{Better: other}},
		"a working stream moves only to a healthy one": {health.Isolated, []finding{ownSick, otherSick}, Verdict{}},
	} {
		require.True(t, tc.want == judge(tc.symptom, tc.findings), name)
	}
}
