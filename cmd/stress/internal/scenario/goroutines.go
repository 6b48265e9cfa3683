package scenario

import (
	"cmp"
	"fmt"
	"path"
	"reflect"
	"runtime"
	"slices"
	"strings"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/watchstream"
)

// watchCode holds the prefixes of the names of the functions that serve watches.
var watchCode = []struct{ prefix, side string }{
	{"go.etcd.io/etcd/client/v3.(*watch", "client"},
	{reflect.TypeFor[watchstream.Watcher]().PkgPath(), "client"},
	{"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc.(*serverWatchStream)", "server"},
}

// watchGoroutines groups the goroutines that are in watch code by where they wait.
func watchGoroutines() []result.Goroutines {
	var stacks []runtime.StackRecord
	n, ok := runtime.GoroutineProfile(nil)
	for !ok {
		stacks = make([]runtime.StackRecord, n+n/4+16)
		n, ok = runtime.GoroutineProfile(stacks)
	}
	// Resolving a stack is slow, and a storm leaves thousands that are the same.
	alike := map[runtime.StackRecord]int{}
	for _, stack := range stacks[:n] {
		alike[stack]++
	}
	places := map[result.Goroutines]int{}
	for stack, count := range alike {
		if place, ok := locate(stack.Stack()); ok {
			places[place] += count
		}
	}
	var groups []result.Goroutines
	for place, count := range places {
		place.Count = count
		groups = append(groups, place)
	}
	slices.SortFunc(groups, func(a, b result.Goroutines) int {
		return cmp.Or(cmp.Compare(a.Side, b.Side), cmp.Compare(a.Function, b.Function), cmp.Compare(a.Location, b.Location))
	})
	return groups
}

// locate finds the innermost frame of watch code in a stack.
func locate(stack []uintptr) (result.Goroutines, bool) {
	frames, callee := runtime.CallersFrames(stack), ""
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		for _, code := range watchCode {
			if strings.HasPrefix(frame.Function, code.prefix) {
				return result.Goroutines{
					Side:     code.side,
					Function: shortName(frame.Function),
					Location: fmt.Sprintf("%s:%d", path.Base(frame.File), frame.Line),
					WaitsIn:  operation(callee),
				}, true
			}
		}
		callee = frame.Function
	}
	return result.Goroutines{}, false
}

// shortName turns "a/b.(*T).M" into "T.M".
func shortName(function string) string {
	_, name, _ := strings.Cut(path.Base(function), ".")
	return strings.NewReplacer("(*", "", ")", "").Replace(name)
}

func operation(callee string) string {
	switch {
	case callee == "":
		return "its own code"
	case callee == "runtime.selectgo":
		return "select"
	case strings.HasPrefix(callee, "runtime.chansend"):
		return "channel send"
	case strings.HasPrefix(callee, "runtime.chanrecv"):
		return "channel receive"
	default:
		return callee[strings.LastIndex(callee, ".")+1:]
	}
}
