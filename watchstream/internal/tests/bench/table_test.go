package bench

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"text/tabwriter"
	"time"
)

var rounds = flag.Int("rounds", 3, "how many times each client does each piece of work")

type client int

const (
	stock client = iota
	ours
	// bare is a gRPC stream with no client around it, which is the limit.
	bare
	// awaited is a bare stream whose callers each wait for their answer, as Watch must.
	awaited
	// shared is ours with a shared prefix.
	shared
	// sends is channel sends alone, with no server or client.
	sends
)

func median[T cmp.Ordered](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// inTurn measures the clients alternately, and returns their medians by client.
func inTurn[T cmp.Ordered](n int, clients []client, measure func(client) T) map[client]T {
	samples := make(map[client][]T)
	for range n {
		for _, who := range clients {
			runtime.GC()
			samples[who] = append(samples[who], measure(who))
		}
	}
	medians := make(map[client]T)
	for who, values := range samples {
		medians[who] = median(values)
	}
	return medians
}

// callers is how many goroutines open watches.
const callers = 256

// spread calls do with each number below n from the given number of goroutines, and
// returns how long that took.
func spread(n, goroutines int, do func(i int)) time.Duration {
	var workers sync.WaitGroup
	var taken atomic.Int64
	start := time.Now()
	for range goroutines {
		workers.Go(func() {
			for i := int(taken.Add(1)) - 1; i < n; i = int(taken.Add(1)) - 1 {
				do(i)
			}
		})
	}
	workers.Wait()
	return time.Since(start)
}

var table, proxyTable [][]string

func addRow(work, stock, ours, ratio string) {
	table = append(table, []string{work, stock, ours, ratio})
}

func addTimes(work string, times map[client]time.Duration) {
	addRow(work, short(times[stock]), short(times[ours]), fmt.Sprintf("%.2fx faster", float64(times[stock])/float64(times[ours])))
	if took, ok := times[shared]; ok {
		addRow("  under a shared prefix", "", short(took), fmt.Sprintf("%.2fx faster", float64(times[stock])/float64(took)))
	}
	for _, limit := range []struct {
		who  client
		name string
	}{{bare, "a bare stream"}, {awaited, "a bare stream whose callers wait"}, {sends, "bare channel sends"}} {
		if took, ok := times[limit.who]; ok {
			addRow(fmt.Sprintf("  %s: %s", limit.name, short(took)), "", "", fmt.Sprintf("%.2fx as long", float64(times[ours])/float64(took)))
		}
	}
}

// short rounds d to three digits.
func short(d time.Duration) string {
	unit := time.Duration(1)
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}

func printTables() {
	printTable("WORK (medians)\tSTOCK\tOURS\tRATIO", table)
	printTable("STOCK CLIENTS (medians)\tDIRECT\tGRPC-PROXY\tWATCHPROXY\tTCP RELAY", proxyTable)
}

func printTable(heading string, table [][]string) {
	if len(table) == 0 {
		return
	}
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(w, "\n"+heading)
	for _, row := range table {
		_, _ = fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush()
}
