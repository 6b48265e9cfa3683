// Package bubble lets etcd run inside a testing/synctest bubble. etcd offers no hook for three things
// that this needs, so this package, and no other, reaches into it with unsafe.
package bubble

import (
	"fmt"
	"strings"
	"testing"
	"time"
	_ "unsafe" //nolint:depguard // for go:linkname

	"go.etcd.io/etcd/api/v3/version"
	_ "go.etcd.io/etcd/client/v3" // it must have made neverDone before init runs
)

// Inside reports whether the calling goroutine is in a bubble, whose clock alone has no
// monotonic reading.
func Inside() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // Equal ignores the difference
}

// neverDone is the Done channel of the contexts of the stock Watcher's streams. It is never closed,
// so nil means the same. But it belongs to no bubble, so a select on it stops a bubble's clock.
//
//go:linkname neverDone go.etcd.io/etcd/client/v3.valCtxCh
var neverDone chan struct{}

// prepared is set once the stock Watcher can run in a bubble.
var prepared bool

func init() {
	known := strings.HasPrefix(version.Version, "3.6.") || strings.HasPrefix(version.Version, "3.7.")
	if known && neverDone != nil && testing.Testing() {
		neverDone, prepared = nil, true
	}
}

// Supported returns an error unless this version of etcd is known to work in a bubble.
func Supported() error {
	if !prepared {
		return errUnknownVersion
	}
	return nil
}

var errUnknownVersion = fmt.Errorf("virtual time needs etcd 3.6 or 3.7, and cannot work with the insides of %s: "+
	"start the cluster outside synctest.Test", version.Version)
