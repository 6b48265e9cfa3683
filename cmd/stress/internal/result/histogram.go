package result

import (
	"math"
	"time"
)

// bucketsPerE makes each bucket 1% wider than the one before.
const bucketsPerE = 100

// A Histogram sums up any number of delays in fixed memory. Its percentiles are
// at most 1% too high, and its maximum is exact.
type Histogram struct {
	buckets [44 * bucketsPerE]int // e^44 ns is beyond any Duration
	count   int
	max     time.Duration
}

// Add counts a delay.
func (h *Histogram) Add(d time.Duration) {
	h.buckets[int(math.Ceil(math.Log(float64(max(d, 1)))*bucketsPerE))]++
	h.count++
	h.max = max(h.max, d)
}

// Latency returns the summary.
func (h *Histogram) Latency() Latency {
	return Latency{Count: h.count, P50: h.percentile(50), P99: h.percentile(99), Max: InMillis(h.max)}
}

func (h *Histogram) percentile(percent int) Millis {
	i := 0
	for rank := (h.count*percent + 99) / 100; rank > h.buckets[i]; i++ {
		rank -= h.buckets[i]
	}
	return InMillis(min(time.Duration(math.Exp(float64(i)/bucketsPerE)), h.max))
}
