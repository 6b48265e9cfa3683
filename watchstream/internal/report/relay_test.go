package report

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestABlockedHandlerLosesOnlyTheOldest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handled := make(chan int)
		r := newRelay(func(v int) { handled <- v })
		r.Post(-1)
		synctest.Wait()
		for v := range capacity + 10 {
			r.Post(v)
		}
		require.Equal(t, -1, <-handled)
		require.Equal(t, 10, <-handled)

		r.Close(time.Second)
		r.Post(0)
		require.Equal(t, 11, <-handled) // synctest fails the test if the goroutine has more
	})
}
