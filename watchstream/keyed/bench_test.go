package keyed_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

// BenchmarkEvents submits from one goroutine, round robin over the keys, to a
// handler that only counts. The time includes draining.
func BenchmarkEvents(b *testing.B) {
	for _, n := range []int{1, 100_000} {
		b.Run(fmt.Sprintf("keys=%d", n), func(b *testing.B) {
			keys := make([]string, n)
			for i := range keys {
				keys[i] = fmt.Sprintf("/pods/%06d", i)
			}
			var handled atomic.Int64
			d, err := keyed.New(keyed.Config[int]{Handle: func(context.Context, string, int) error {
				handled.Add(1)
				return nil
			}})
			require.NoError(b, err)
			ctx := b.Context()
			b.ReportAllocs()
			b.ResetTimer()
			for i := range b.N {
				if err := d.Submit(ctx, keys[i%n], i); err != nil {
					b.Fatal(err)
				}
			}
			drain(b, d)
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "events/s")
			require.EqualValues(b, b.N, handled.Load())
		})
	}
}
