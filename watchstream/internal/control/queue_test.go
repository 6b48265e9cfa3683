package control_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/control"
)

type create struct{ collection.Links[create] }

func TestOnlyAWindowOfCancelsIsInFlight(t *testing.T) {
	var counters control.Counters
	q := control.New[create](&counters)
	for id := range int64(1000) {
		q.Cancel(control.Cancel{ID: id})
	}
	take := func(while func() bool) (n int) {
		for ; while(); n++ {
			q.TakeCancel()
		}
		return n
	}

	require.Equal(t, control.Window/2, take(func() bool { return !q.NeedsMark() }))
	mark := q.Mark()
	require.Equal(t, control.Window/2, take(q.CancelReady))
	q.Acknowledge(mark)
	require.Equal(t, control.Window/2, take(q.CancelReady))

	waiting := new(create)
	q.Create(waiting)
	q.DropCancels()
	require.Same(t, waiting, q.NextCreate())
	const sent = control.Window * 3 / 2
	require.Equal(t, control.Counters{Depth: 1, Peak: 1000, CancelsSent: sent, CancelsCoalesced: 1000 - sent}, counters)
}
