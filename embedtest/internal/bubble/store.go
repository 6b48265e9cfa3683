package bubble

import (
	"reflect"
	"sync"
	"time"
	"unsafe" //nolint:depguard // the store's loops and what stops them are private

	"go.etcd.io/etcd/server/v3/etcdserver"
)

// When one pass of the store's sync loop leaves watchers behind, the loop waits for as long as the pass
// took. In a bubble that is no time at all, and a ticker panics if it is set to that. The loop holds no
// lock then and keeps no state, so it can simply be started again.
const (
	zeroWaitPanic = "non-positive interval for Ticker.Reset"
	passTime      = time.Millisecond
)

// Each of these runs until the store's stopc is closed, and then calls Done on its wg.

//go:linkname syncWatchersLoop go.etcd.io/etcd/server/v3/storage/mvcc.(*watchableStore).syncWatchersLoop
func syncWatchersLoop(store unsafe.Pointer)

//go:linkname syncVictimsLoop go.etcd.io/etcd/server/v3/storage/mvcc.(*watchableStore).syncVictimsLoop
func syncVictimsLoop(store unsafe.Pointer)

// SuperviseStore has the loops of the server's store run on goroutines of ours, which outlive that
// panic. Call it before the server has a client.
func SuperviseStore(s *etcdserver.EtcdServer) error {
	store := indirect(reflect.ValueOf(s.KV()))
	stop, loops := pointerTo[chan struct{}](field(store, "stopc")), pointerTo[sync.WaitGroup](field(store, "wg"))
	if store.Type().Name() != "watchableStore" || stop == nil || loops == nil {
		return errUnknownVersion
	}
	close(*stop)
	loops.Wait()
	*stop = make(chan struct{})

	address := store.Addr().UnsafePointer()
	loops.Add(1)
	go syncVictimsLoop(address)
	loops.Go(func() {
		for loops.Add(1); syncUntilZeroWait(address); loops.Add(1) {
			time.Sleep(passTime)
		}
	})
	return nil
}

// syncUntilZeroWait runs the sync loop, and reports false if that has ended because the store is closing.
func syncUntilZeroWait(store unsafe.Pointer) (unfinished bool) {
	defer func() {
		switch cause := recover(); cause {
		case nil:
		case zeroWaitPanic:
			unfinished = true
		default:
			panic(cause)
		}
	}()
	syncWatchersLoop(store)
	return false
}
