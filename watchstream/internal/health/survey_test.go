package health

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEndpointsWithoutAConnectionAreNamedAsFarAsTheyCanBe(t *testing.T) {
	for want, endpoints := range map[string][]string{
		"":                      {"https://a:2379", "a:2379"},
		"10.0.0.2:2379":         {"http://10.0.0.1:2379", "http://user:secret@10.0.0.2:2379"},
		"one of a:2379, b:2379": {"b:2379", "https://a:2379"},
	} {
		h := New(Config{Reach: Streams, Timeout: time.Second, Rand: rand.New(rand.NewPCG(1, 1))})
		h.Connected(Conn{ID: "1", Addr: "10.0.0.1:2379"})
		h.Step(time.Second/2, endpoints)
		require.Len(t, h.Survey(), 1, "the others may still be connecting")

		h.Step(time.Second/2, endpoints)
		unreachable := ""
		for _, c := range h.Survey() {
			if c.Symptom == Unconnected {
				unreachable += c.Endpoint
			}
		}
		require.Equal(t, want, unreachable)
	}
}
