package contract

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// The informer has its own tests. This one is here to meet every kind of server.
func TestAnInformersReadsAreConsistent(t *testing.T) {
	eachTarget(t, []string{"ours"}, nil, func(x *target) {
		x.put("/in/listed", "")
		inf, err := informer.New(x.Context(), x.cli, "/in/")
		require.NoError(x, err)
		defer inf.Stop()
		require.NoError(x, inf.WaitSynced(bounded(x.T)))

		requireKeys := func(n int) {
			x.put("/out", "") // a revision that no event will announce
			snapshot, err := inf.Snapshot(bounded(x.T))
			require.NoError(x, err)
			require.Equal(x, n, snapshot.Len())
		}
		for i := range 5 {
			x.put("/in/"+strconv.Itoa(i), "")
			requireKeys(i + 2)
		}
		x.delete("/in/listed")
		requireKeys(5)
	})
}
