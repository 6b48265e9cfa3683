// Package scenario applies a load to one client and judges what it delivered.
//
// Every scenario runs on a rig. All but the fleet keep two probes going from start
// to end: a watch that survives whatever happens, and a loop that opens new ones. A
// run has a process to itself, because a hung client cannot be relied on to let go
// of anything and etcd counts watchers per process.
package scenario

import (
	"fmt"
	"slices"
	"time"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest"
)

// A Scenario is a load and what is known of it before it runs.
type Scenario struct {
	Name    string
	Summary string
	// Defaults is not zero in the parameters that the scenario takes.
	Defaults          result.Parameters
	TakesKeys         bool
	TakesSharedPrefix bool
	TakesStandby      bool
	MaxWatches        int
	Transports        []result.Transport
	// DurationUsage says what its duration is, if that is not the length of the load.
	DurationUsage string
	// NeedsEmbedded says why it cannot run on a real cluster, or is empty if it can.
	NeedsEmbedded string
	// Describe says in a sentence what one run does.
	Describe func(result.Parameters) string

	cluster []embedtest.Option
	run     func(*rig) error
}

var (
	bothTransports = []result.Transport{result.InProcess, result.TCP}
	hangTimeout    = result.InMillis(5 * time.Second)
)

// All lists the scenarios. The first is the default.
var All = []Scenario{{
	Name:              "storm",
	Summary:           "Open many watches and cancel them all at once (the default)",
	Defaults:          result.Parameters{Watches: 80_000, HangTimeout: hangTimeout},
	TakesKeys:         true,
	MaxWatches:        1_000_000,
	TakesSharedPrefix: true,
	Transports:        bothTransports,
	Describe: func(p result.Parameters) string {
		return fmt.Sprintf("open %s, then cancel them all at once.", watchesOnKeys(p))
	},
	run: storm,
}, {
	Name:          "kill",
	Summary:       "SIGKILL a process that holds many watches through a gateway",
	Defaults:      result.Parameters{Watches: 5000, HangTimeout: hangTimeout},
	TakesKeys:     true,
	MaxWatches:    100_000,
	Transports:    []result.Transport{result.InProcess},
	NeedsEmbedded: "its gateway calls the server in-process",
	Describe: func(p result.Parameters) string {
		return fmt.Sprintf("a process opens %s through a gateway, and is killed with SIGKILL.", watchesOnKeys(p))
	},
	run: kill,
}, {
	Name:       "churn",
	Summary:    "Open and cancel watches steadily while their keys are written",
	Defaults:   result.Parameters{Watches: 1000, Rate: 1000, Duration: result.InMillis(5 * time.Second), HangTimeout: hangTimeout},
	TakesKeys:  true,
	MaxWatches: 100_000,
	Transports: bothTransports,
	Describe: func(p result.Parameters) string {
		return fmt.Sprintf("keep %s for %v, with up to %s replaced and %d writes a second.",
			watchesOnKeys(p), p.Duration.Duration(), result.Number(p.Rate), time.Second/churnWriteInterval)
	},
	run: churn,
}, {
	Name:       "fanout",
	Summary:    "Deliver every write of one key to many watches",
	Defaults:   result.Parameters{Watches: 2000, Duration: result.InMillis(5 * time.Second), HangTimeout: hangTimeout},
	MaxWatches: 100_000,
	Transports: bothTransports,
	Describe: func(p result.Parameters) string {
		return fmt.Sprintf("keep %s of one key for %v, under up to %d writes a second.",
			watches(p.Watches), p.Duration.Duration(), time.Second/fanoutInterval)
	},
	run: fanout,
}, {
	Name:              "reconnect",
	Summary:           "Drop the client's connections under many watches",
	Defaults:          result.Parameters{Watches: 500, Drops: 5, HangTimeout: hangTimeout},
	TakesKeys:         true,
	MaxWatches:        20_000,
	TakesSharedPrefix: true,
	Transports:        []result.Transport{result.TCP},
	Describe: func(p result.Parameters) string {
		return fmt.Sprintf("keep %s; %s, drop the connection and write every key.",
			watchesOnKeys(p), result.Count(p.Drops, "time", "times"))
	},
	run: reconnect,
}, {
	Name:          "slow",
	Summary:       "Write to a watch whose consumer has stopped reading",
	Defaults:      result.Parameters{MiB: 384, HangTimeout: hangTimeout},
	Transports:    bothTransports,
	NeedsEmbedded: "its writes would use up the quota of a cluster that it may not compact",
	Describe: func(p result.Parameters) string {
		return fmt.Sprintf("write %s MiB to a watch that nobody reads, then read it all.", result.Number(p.MiB))
	},
	cluster: []embedtest.Option{embedtest.WithConfig(keepFewEntries)},
	run:     slow,
}, {
	Name:    "chaos",
	Summary: "Break a cluster of three in ways that a seed decides",
	// The seed is one with a silent fault long enough for watchstream to move.
	// After the last fault, gRPC alone may back off for seconds before it redials.
	Defaults:      result.Parameters{Watches: 200, Rate: 50, Seed: 7, Duration: result.InMillis(20 * time.Second), HangTimeout: 2 * hangTimeout},
	TakesKeys:     true,
	TakesStandby:  true,
	MaxWatches:    10_000,
	Transports:    []result.Transport{result.TCP},
	NeedsEmbedded: "it restarts and partitions members",
	Describe: func(p result.Parameters) string {
		return fmt.Sprintf("churn %s on three members for %v, under the faults of seed %d.",
			watchesOnKeys(p), p.Duration.Duration(), p.Seed)
	},
	cluster: []embedtest.Option{embedtest.WithMembers(chaosMembers)},
	run:     chaos,
}, {
	Name:    "fleet",
	Summary: "Take many clients with passwords through a drop and a partition",
	// The stock client's partition lasts for the hang timeout, and logins take most of the rest of a minute.
	Defaults:      result.Parameters{Clients: 200, Duration: result.InMillis(3 * time.Second), HangTimeout: result.InMillis(7 * time.Second)},
	Transports:    []result.Transport{result.TCP},
	DurationUsage: "length of the quiet period",
	NeedsEmbedded: "it adds a user and partitions a member",
	Describe: func(p result.Parameters) string {
		return fmt.Sprintf("take %s on three members through %v of quiet, a drop and a partition.",
			result.Count(p.Clients, "password client", "password clients"), p.Duration.Duration())
	},
	// A member can refuse a simple token that another has only just issued, which ends
	// a stock watch before any fault. Every member accepts a JWT at once.
	cluster: []embedtest.Option{embedtest.WithMembers(fleetMembers), embedtest.WithJWT(24 * time.Hour), embedtest.WithConfig(costlyLogins)},
	run:     runFleet,
}}

func named(name string) (Scenario, error) {
	i := slices.IndexFunc(All, func(s Scenario) bool { return s.Name == name })
	if i < 0 {
		return Scenario{}, fmt.Errorf("no scenario is called %q", name)
	}
	return All[i], nil
}

func watches(n int) string { return result.Count(n, "watch", "watches") }

func watchesOnKeys(p result.Parameters) string {
	text := watches(p.Watches) + " on " + result.Count(p.Keys, "key", "keys")
	if p.SharedPrefix {
		text += " under a shared prefix"
	}
	if p.Standby {
		text += " with a standby"
	}
	return text
}
