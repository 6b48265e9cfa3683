package watchstream

import (
	"cmp"
	"context"
	"reflect"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover"
)

// NewClient is [clientv3.New] with a [Watcher] installed, and with every call kept away
// from members that are silent, have no leader or stay behind. Closing the client closes
// the Watcher.
//
// Within half a second of such a fault, new calls go to other members. Reads, logins and lease renewals
// in flight are also sent there, and the first good answer wins. A write, lock or campaign in flight is
// never ended or sent twice: as with the stock client, it waits for its member or its context. If no
// member is well, calls go to all of them.
//
// The client has a gRPC balancer of its own, which takes the place of any service config
// in cfg.DialOptions.
func NewClient(cfg clientv3.Config, opts ...Option) (*clientv3.Client, error) {
	s, err := newSettings(opts)
	if err != nil {
		return nil, err
	}
	made := new(madeClient)
	cfg.Context = context.WithValue(cmp.Or(cfg.Context, context.Background()), madeClientKey{}, made)
	cli, reach, err := failover.Connect(cfg, s.failover())
	if err != nil {
		return nil, err
	}
	_ = cli.Watcher.Close() // the stock one, which has no watch to fail
	made.client, made.watcher = cli, watcherFor(cli, s, reach)
	cli.Watcher = made.watcher
	return cli, nil
}

// madeClient is what [NewClient] made. It is kept in the client's own context, so that it
// is collected with the client.
type madeClient struct {
	client  *clientv3.Client
	watcher *Watcher
}

type madeClientKey struct{}

// WatcherOf returns the [Watcher] behind cli.Watcher, or nil if there is none.
//
// It sees through wrappers that embed the clientv3.Watcher that they wrap, as
// namespace.NewWatcher does. For a client from [NewClient], any wrapper will do.
func WatcherOf(cli *clientv3.Client) *Watcher {
	if cli == nil {
		return nil
	}
	const maxWrappers = 32 // in case they form a ring
	for next, n := cli.Watcher, 0; next != nil && n < maxWrappers; next, n = unwrap(next), n+1 {
		if w, ok := next.(*Watcher); ok {
			return w
		}
	}
	if ctx := cli.Ctx(); ctx != nil {
		// The context may have been inherited from another client.
		if made, ok := ctx.Value(madeClientKey{}).(*madeClient); ok && made.client == cli {
			return made.watcher
		}
	}
	return nil
}

// unwrap returns the clientv3.Watcher that wrapper embeds, or nil.
func unwrap(wrapper clientv3.Watcher) clientv3.Watcher {
	v := reflect.Indirect(reflect.ValueOf(wrapper))
	if v.Kind() != reflect.Struct {
		return nil
	}
	field, ok := v.Type().FieldByName("Watcher")
	if !ok {
		return nil
	}
	v, err := v.FieldByIndexErr(field.Index)
	if err != nil {
		return nil
	}
	inner, _ := reflect.TypeAssert[clientv3.Watcher](v)
	return inner
}
