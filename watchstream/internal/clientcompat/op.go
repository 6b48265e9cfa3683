package clientcompat

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Watch is what the options of one Watch call ask for.
type Watch struct {
	Spec          wire.Spec
	Revision      int64
	CreatedNotify bool
}

// opFields has the indexes of the private fields of [clientv3.Op] that options set.
type opFields struct {
	prevKV, fragment, progressNotify, createdNotify, filterPut, filterDelete int
	notForWatch                                                              []namedField
}

type namedField struct {
	index  int
	option string
}

// Client 3.6 has no getters for the fields. Their names may change, so each is found by
// applying its option and seeing what that has set.
var fields = sync.OnceValues(func() (f opFields, err error) {
	find := func(name string, opt clientv3.OpOption) int {
		index, findErr := fieldSetBy(name, opt)
		err = cmp.Or(err, findErr)
		return index
	}
	f.prevKV, f.fragment = find("WithPrevKV", clientv3.WithPrevKV()), find("WithFragment", clientv3.WithFragment())
	f.progressNotify = find("WithProgressNotify", clientv3.WithProgressNotify())
	f.createdNotify = find("WithCreatedNotify", clientv3.WithCreatedNotify())
	f.filterPut, f.filterDelete = find("WithFilterPut", clientv3.WithFilterPut()), find("WithFilterDelete", clientv3.WithFilterDelete())
	for name, opt := range map[string]clientv3.OpOption{
		"WithLease": clientv3.WithLease(1), "WithLimit": clientv3.WithLimit(1),
		"WithSort":         clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend),
		"WithSerializable": clientv3.WithSerializable(), "WithCountOnly": clientv3.WithCountOnly(),
		"WithMinModRev": clientv3.WithMinModRev(1), "WithMaxModRev": clientv3.WithMaxModRev(1),
		"WithMinCreateRev": clientv3.WithMinCreateRev(1), "WithMaxCreateRev": clientv3.WithMaxCreateRev(1),
	} {
		f.notForWatch = append(f.notForWatch, namedField{find(name, opt), name})
	}
	slices.SortFunc(f.notForWatch, func(a, b namedField) int { return a.index - b.index })
	return f, err
})

func fieldSetBy(name string, opt clientv3.OpOption) (int, error) {
	op := new(clientv3.Op)
	opt(op)
	var set []int
	for v, i := reflect.ValueOf(op).Elem(), 0; i < v.NumField(); i++ {
		if !v.Field(i).IsZero() {
			set = append(set, i)
		}
	}
	if len(set) != 1 {
		return 0, fmt.Errorf("watchstream: this version of etcd's client is not supported: clientv3.%s sets %d fields of an Op", name, len(set))
	}
	return set[0], nil
}

// Supported returns an error if this version of etcd's client cannot be worked with.
func Supported() error {
	_, err := fields()
	return err
}

// ParseWatch applies opts. It returns an error where the stock Watcher panics.
func ParseWatch(key string, opts []clientv3.OpOption) (Watch, error) {
	if len(opts) == 0 {
		return Watch{Spec: wire.Spec{Key: key}}, nil
	}
	f, err := fields()
	if err != nil {
		return Watch{}, err
	}
	op := new(clientv3.Op)
	op.WithKeyBytes([]byte(key))
	for _, opt := range opts {
		if opt == nil {
			return Watch{}, errors.New("watchstream: an option given to Watch is nil")
		}
		opt(op)
	}
	v := reflect.ValueOf(op).Elem()
	isSet := func(index int) bool { return !v.Field(index).IsZero() }
	for _, bad := range f.notForWatch {
		if isSet(bad.index) {
			return Watch{}, fmt.Errorf("watchstream: clientv3.%s does not apply to a watch: leave it out", bad.option)
		}
	}
	if string(op.KeyBytes()) != key { // an option of the caller's own has changed it
		key = string(op.KeyBytes())
	}
	return Watch{
		Spec: wire.Spec{
			Key: key, End: string(op.RangeBytes()),
			PrevKV: isSet(f.prevKV), Fragment: isSet(f.fragment), ProgressNotify: isSet(f.progressNotify),
			FilterPut: isSet(f.filterPut), FilterDelete: isSet(f.filterDelete),
		},
		Revision:      op.Rev(),
		CreatedNotify: isSet(f.createdNotify),
	}, nil
}
