package contract

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

func TestSoakASharedPrefixThatIsFarBehindFetchesItsHistoryInParts(t *testing.T) {
	onlyInSoak(t)
	const riders, writesEach = 1000, 20
	c := embedtest.Start(t)
	link := newLink(t, c.Member(0).Endpoint())
	_, w := connect(t, c, via(link.Endpoint()), watchstream.WithSharedPrefix("/p/"))
	watches, missed := make([]clientv3.WatchChan, riders), make([][]int64, riders)
	inParallel(riders, func(i int) { watches[i] = w.Watch(t.Context(), fmt.Sprint("/p/", i), clientv3.WithPrevKV()) })

	link.Blackhole()
	inParallel(riders, func(i int) {
		for n := range writesEach {
			key := fmt.Sprint("/p/", i)
			if i > riders/2 && n%3 == 0 { // so that later batches span more than the first
				key = "/other"
			}
			if resp, err := c.Client().Put(t.Context(), key, ""); assert.NoError(t, err) && key != "/other" {
				missed[i] = append(missed[i], resp.Header.Revision)
			}
		}
	})
	link.Drop()
	link.Heal()
	for i, ch := range slices.Backward(watches) {
		expect(t, ch, missed[i]...)
	}
	require.Greater(t, w.Stats().CancelsSent, uint64(10), "no watcher was sent ahead")
	expect(t, watches[0], put(t, c.Client(), "/p/0", ""))
	require.NoError(t, c.WaitWatchers(bounded(t), 1))
}
