package compare

import (
	"math"
	"math/rand/v2"
	"time"
)

const (
	shortestFault = 500 * time.Millisecond
	longestFault  = 50 * time.Second

	floodWrites = 300
)

// An author draws a schedule from a seed.
type author struct {
	random *rand.Rand
	schedule
}

func scheduleOf(seed uint64) schedule {
	a := &author{random: rand.New(rand.NewPCG(seed, 0))}
	a.tokens = pick(a, noTokens, noTokens, simpleTokens, jwtTokens)

	// The first fault is at home, where it is sure to meet the watches. Some wait for the tokens to expire.
	at := 2*time.Second + a.upTo(tokenTTL+2*time.Second)
	end := a.addFault(at, home)
	others := []role{follower, leader}
	a.random.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	for _, on := range others[:pick(a, 0, 0, 1, 1, 2)] {
		at += a.upTo(end - at + 5*time.Second)
		end = max(end, a.addFault(at, on))
	}
	if a.oneIn(4) {
		end = a.addFault(end+time.Second+a.upTo(5*time.Second), home)
	}
	// After a restore, etcd holds up calls with an older simple token, for as long as luck has it.
	if a.tokens != simpleTokens && a.oneIn(8) {
		a.addRestore(end + 3*time.Second)
	}
	return a.schedule
}

// addFault adds a fault and what goes on around it, and returns when it ends.
func (a *author) addFault(at time.Duration, on role) time.Duration {
	fault := step{at: at, lasts: a.faultLength(), action: pick(a, memberFaults...), on: on}
	a.add(fault)

	// Calls are costly, so they are made where they matter: as a fault begins, and as it ends.
	a.add(step{at: at - 750*time.Millisecond, lasts: 4 * time.Second, action: makeCalls})
	if fault.lasts > 5*time.Second {
		a.add(step{at: fault.end() - 750*time.Millisecond, lasts: 2 * time.Second, action: makeCalls})
	}
	// A flood fills the stream of a link that is held up. One is enough, since floods are costly.
	heldUp := fault.action == pauseLink || fault.action == pauseMember || fault.action == slowLink
	if !a.does(flood) && (a.oneIn(8) || (heldUp && a.oneIn(2))) {
		a.add(step{at: at + 10*time.Millisecond, action: flood, writes: floodWrites})
	}
	if a.oneIn(4) {
		a.add(step{at: a.upTo(at), action: compact})
	}
	if a.oneIn(2) {
		a.add(step{at: at + a.upTo(fault.lasts), action: compact})
	}
	if a.tokens != noTokens && !a.does(changePassword) && a.oneIn(4) {
		from := at - time.Second + a.upTo(2*time.Second)
		a.add(step{at: from, lasts: fault.end() + time.Second - from, action: changePassword})
	}
	return fault.end()
}

func (a *author) addRestore(at time.Duration) {
	a.add(step{at: 0, action: snapshot})
	a.add(step{at: at, action: restore})
	a.add(step{at: at + a.upTo(3*time.Second), action: writeIdleKey})
	if a.oneIn(2) {
		a.add(step{at: at + a.upTo(3*time.Second), action: flood, writes: floodWrites})
	}
}

func (a *author) add(s step) { a.steps = append(a.steps, s) }

// faultLength is even on a logarithmic scale, as the timers that it should straddle are.
func (a *author) faultLength() time.Duration {
	factor := math.Pow(float64(longestFault/shortestFault), a.random.Float64())
	return time.Duration(factor * float64(shortestFault)).Round(100 * time.Millisecond)
}

func (a *author) upTo(limit time.Duration) time.Duration {
	return time.Duration(a.random.Int64N(int64(limit))).Truncate(100 * time.Millisecond)
}

func (a *author) oneIn(n int) bool { return a.random.IntN(n) == 0 }

func pick[T any](a *author, choices ...T) T { return choices[a.random.IntN(len(choices))] }
