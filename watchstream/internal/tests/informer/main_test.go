package informer

import (
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/watchstream/etcdwatch/embedtest"
)

// shared is one member for all the tests that need neither faults nor compaction.
var shared struct {
	once    sync.Once
	cluster *embedtest.Cluster
	err     error
}

func sharedCluster(tb testing.TB) *embedtest.Cluster {
	shared.once.Do(func() { shared.cluster, shared.err = embedtest.New() })
	require.NoError(tb, shared.err)
	return shared.cluster
}

type suite struct{ *testing.M }

func (s suite) Run() int {
	code := s.M.Run()
	if shared.cluster != nil {
		if err := shared.cluster.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
	}
	return code
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(suite{m}) }
