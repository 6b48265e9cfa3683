package engine_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A caller resumes after the last revision that it saw, so half of one would lose the rest.
func TestAnEventOverTheLimitWithholdsItsWholeRevision(t *testing.T) {
	r := newRig(t)
	r.config.MaxEventSize = 100
	watch := r.watch("k")
	before, small := r.write("k"), r.write("k")
	large := putAt("k", r.revision)
	large.Kv.Value = make([]byte, r.config.MaxEventSize)
	r.streams[0].deliver(before, small, large, r.write("k"))

	require.Equal(t, []int64{before.Kv.ModRevision}, watch.got)
	require.NotNil(t, watch.ending)
	require.Equal(t, codes.ResourceExhausted, status.Code(watch.ending.Err))
}
