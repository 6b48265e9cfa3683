package result

import (
	"math"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPercentilesAreWithinOnePercentAndTheMaximumIsExact(t *testing.T) {
	var h Histogram
	require.Equal(t, Latency{}, h.Latency())
	for ms := range time.Duration(1000) {
		h.Add((ms + 1) * time.Millisecond)
	}
	l := h.Latency()
	require.InEpsilon(t, 500, float64(l.P50), 0.0101)
	require.InEpsilon(t, 990, float64(l.P99), 0.0101)
	require.Equal(t, Millis(1000), l.Max)

	h.Add(-1)
	h.Add(math.MaxInt64)
	require.Equal(t, 1002, h.Latency().Count)
}

func TestFiguresAreShort(t *testing.T) {
	for m, want := range map[Millis]string{0.04: "0.0ms", 9.94: "9.9ms", 9.96: "10ms", 999.4: "999ms", 999.6: "1.0s", 61500: "61.5s"} {
		require.Equal(t, want, m.String())
	}
	require.Equal(t, "1,000,050", Number(1_000_050))
}

func TestTheManualDocumentsEveryJSONField(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/stress.md")
	require.NoError(t, err)
	var visit func(reflect.Type)
	visit = func(typ reflect.Type) {
		switch {
		case typ.Kind() == reflect.Slice, typ.Kind() == reflect.Pointer:
			visit(typ.Elem())
		case typ.Kind() == reflect.Struct && typ != reflect.TypeFor[time.Time]():
			for field := range typ.Fields() {
				name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
				require.True(t, strings.Contains(string(manual), "`"+name+"`"), "the manual lacks %s.%s", typ.Name(), name)
				visit(field.Type)
			}
		}
	}
	visit(reflect.TypeFor[Session]())
}
