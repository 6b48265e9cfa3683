package clientcompat

import (
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestAnOptionThatCannotBeTracedToOneFieldIsAnError(t *testing.T) {
	require.NoError(t, Supported())
	both := func(op *clientv3.Op) { clientv3.WithPrevKV()(op); clientv3.WithFragment()(op) }
	for _, opt := range []clientv3.OpOption{func(*clientv3.Op) {}, both} {
		_, err := fieldSetBy("WithNews", opt)
		require.ErrorContains(t, err, "not supported: clientv3.WithNews")
	}
}
