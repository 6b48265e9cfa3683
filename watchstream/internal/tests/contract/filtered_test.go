package contract

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestAnEventThatAFilterHidesIsNoRollback(t *testing.T) {
	t.Parallel()
	nested := func(op clientv3.Op) clientv3.Op { return clientv3.OpTxn(nil, []clientv3.Op{op}, nil) }
	// etcd refuses most transactions that write a key twice, but not these.
	cases := map[string]struct {
		filter clientv3.OpOption
		writes []clientv3.Op
	}{
		"a put":    {clientv3.WithFilterPut(), []clientv3.Op{clientv3.OpDelete("/", clientv3.WithFromKey()), clientv3.OpPut("/k", "")}},
		"a delete": {clientv3.WithFilterDelete(), []clientv3.Op{nested(clientv3.OpPut("/k", "")), nested(clientv3.OpDelete("/k"))}},
	}
	each(t, []string{"a put", "a delete"}, func(t *testing.T, hidden string) {
		eachCase(t, stockAndNew, func(t *testing.T, m maker) {
			c := embedtest.Start(t)
			ls := linksTo(t, c, 1)
			put(t, c.Client(), "/k", "")
			ch := m.client(t, configOf(c, ls.option)).Watch(t.Context(), "/k", cases[hidden].filter)
			for range 2 {
				resp, err := c.Client().Txn(bounded(t)).Then(cases[hidden].writes...).Commit()
				require.NoError(t, err)
				expect(t, ch, resp.Header.Revision)
				ls[0].Drop()
				time.Sleep(stallTimeout)
			}
		})
	})
}
