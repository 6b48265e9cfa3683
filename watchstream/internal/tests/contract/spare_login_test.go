package contract

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
)

// A spare connection logs in with its own copy of the password, which no healthy client uses.
func TestAWrongPasswordOnASpareConnectionIsNeverLogged(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t, embedtest.WithAuth())
	require.NoError(t, c.AddUser(bounded(t), "user", "secret", "/mine/"))
	core, logs := observer.New(zap.DebugLevel)
	endpoint := c.Member(0).Endpoint()
	cli, err := clientv3.New(clientv3.Config{Endpoints: []string{endpoint}, Username: "user", Password: "secret", Logger: zap.New(core)})
	require.NoError(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	spare, err := clientcompat.NewDialer(cli).Dial(bounded(t), endpoint)
	require.NoError(t, err)
	t.Cleanup(func() { _ = spare.Close() })
	_, err = c.Client().UserChangePassword(bounded(t), "user", "changed")
	require.NoError(t, err)

	_, _, err = spare.Watch(bounded(t), true, nil)
	require.ErrorIs(t, rpctypes.Error(err), rpctypes.ErrAuthFailed)
	require.NotZero(t, logs.Len(), "the client logs elsewhere")
	for _, line := range logs.All() {
		require.NotContains(t, fmt.Sprint(line.Message, line.ContextMap()), "secret")
	}
}
