package result

import (
	"fmt"
	"strconv"
	"time"
)

// Millis is a duration in milliseconds, to the microsecond.
type Millis float64

// InMillis converts d.
func InMillis(d time.Duration) Millis { return Millis(d.Microseconds()) / 1000 }

// Duration converts m.
func (m Millis) Duration() time.Duration { return time.Duration(m * Millis(time.Millisecond)) }

// String rounds m to what a reader can use.
func (m Millis) String() string {
	switch {
	case m < 9.95:
		return fmt.Sprintf("%.1fms", float64(m))
	case m < 999.5:
		return fmt.Sprintf("%.0fms", float64(m))
	default:
		return fmt.Sprintf("%.1fs", float64(m)/1000)
	}
}

// Number writes n, which is not negative, with a comma between thousands.
func Number(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", Number(n/1000), n%1000)
}

// Count writes n and the noun that agrees with it.
func Count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return Number(n) + " " + many
}
