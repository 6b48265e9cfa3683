package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/informer"
	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

const (
	claimPrefix = "/claims/"
	grantPrefix = "/grants/"
)

// A claim asks for a port.
type claim struct {
	Port int `json:"port"`
}

// reconcile makes a claim's grant match the present state of all claims. Of
// those for one port, the one written first is granted. The others fail, and so
// are retried until the port is free.
//
// To stay short it leaves two things out: removing the grant of a claim that was
// deleted while no controller ran, and reserving the port of an invalid claim.
func reconcile(ctx context.Context, kv clientv3.KV, claims *informer.Typed[claim], key string) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	snapshot, err := claims.Snapshot(ctx)
	if err != nil {
		return err
	}
	grant := grantPrefix + strings.TrimPrefix(key, claimPrefix)
	mine, found, err := snapshot.Get(key)
	if err != nil {
		return keyed.Permanent(err) // A typo withdraws nothing, and only a new value can mend it.
	}
	if !found {
		_, err = kv.Delete(ctx, grant)
		return err
	}

	port := strconv.Itoa(mine.Object.Port)
	rivals, err := snapshot.ByIndex("port", port)
	if err != nil {
		return err
	}
	// The rivals are in key order, so a tie goes to the first key.
	first := slices.MinFunc(rivals, func(a, b informer.Item[claim]) int { return cmp.Compare(a.KV.ModRevision, b.KV.ModRevision) })
	if first.KV.Key != key {
		_, err = kv.Delete(ctx, grant)
		return errors.Join(fmt.Errorf("the port is taken by %q", first.KV.Key), err)
	}
	_, err = kv.Put(ctx, grant, port)
	return err
}
