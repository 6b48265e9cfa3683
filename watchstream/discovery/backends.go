package discovery

import (
	"iter"
	"math/rand/v2"

	"go.uber.org/zap"
	"google.golang.org/grpc/resolver"

	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

// backends holds the records of one service, by key.
type backends map[string]backend

type backend struct {
	record mirror.KeyValue
	addr   string // empty if the key has never held a valid record
}

// next returns the backends that records describe. It decodes only the records that differ
// from b's, so a malformed one is logged once. As with etcd's resolver, a key that is
// overwritten with a malformed record keeps its address.
func (b backends) next(records iter.Seq[mirror.KeyValue], log *zap.Logger) backends {
	next := make(backends, len(b))
	for record := range records {
		known := b[record.Key]
		if known.record.CreateRevision != record.CreateRevision {
			known = backend{}
		}
		if known.record != record {
			known.record = record
			if addr, err := decode(record.Value); err != nil {
				log.Warn("skipping a malformed record", zap.String("key", record.Key), zap.Error(err))
			} else {
				known.addr = addr
			}
		}
		next[record.Key] = known
	}
	return next
}

// addresses returns the set of addresses.
func (b backends) addresses() addresses {
	set := make(addresses, len(b))
	for _, known := range b {
		if known.addr != "" {
			set[known.addr] = struct{}{}
		}
	}
	return set
}

type addresses map[string]struct{}

// state lists the addresses in random order. gRPC's default balancer takes the first, so a
// fixed order would send every client to the same backend.
func (set addresses) state() resolver.State {
	var state resolver.State
	for addr := range set {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: addr})
	}
	rand.Shuffle(len(state.Addresses), func(i, j int) {
		state.Addresses[i], state.Addresses[j] = state.Addresses[j], state.Addresses[i]
	})
	// Newer balancers read Endpoints, and those built on gRPC's balancer/base read Addresses.
	for _, addr := range state.Addresses {
		state.Endpoints = append(state.Endpoints, resolver.Endpoint{Addresses: []resolver.Address{addr}})
	}
	return state
}
