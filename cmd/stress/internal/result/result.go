// Package result holds what stress measured. Its JSON form is the output of
// "-w json", which docs/stress.md documents field by field.
package result

import "time"

// A Client is one of the two Watchers that are compared.
type Client string

// The clients.
const (
	Stock       Client = "stock"
	Watchstream Client = "watchstream"
)

// A Transport is the way from a client to the server.
type Transport string

// The transports.
const (
	InProcess Transport = "inprocess"
	TCP       Transport = "tcp"
)

// A Verdict sums up a run. None depends on how fast the run was.
type Verdict string

// The verdicts.
const (
	Pass  Verdict = "pass"
	Hung  Verdict = "hung"  // writes went on, and the client did nothing at all
	Fail  Verdict = "fail"  // the client broke a guarantee or a limit, or leaked
	Error Verdict = "error" // the run could not be completed, so it says nothing of the client
)

// A Session is one invocation of the command.
type Session struct {
	Scenario string `json:"scenario"`
	// Description says in a sentence what load each run applied.
	Description string     `json:"description"`
	Started     time.Time  `json:"started"`
	Parameters  Parameters `json:"parameters"`
	Versions    Versions   `json:"versions"`
	Runs        []Run      `json:"runs,omitempty"`
	// Check takes the place of runs in "stress check".
	Check *Check `json:"check,omitempty"`
	// Passed is whether every run of the deciding client passed, or the check did.
	Passed bool `json:"passed"`
}

// Parameters size a scenario. Those that it does not take are zero.
type Parameters struct {
	Clients     int      `json:"clients,omitempty"`
	Watches     int      `json:"watches,omitempty"`
	Keys        int      `json:"keys,omitempty"`
	Rate        int      `json:"rate,omitempty"`
	Drops       int      `json:"drops,omitempty"`
	MiB         int      `json:"mib,omitempty"`
	Seed        int      `json:"seed,omitempty"`
	Duration    Millis   `json:"duration_ms,omitempty"`
	HangTimeout Millis   `json:"hang_timeout_ms,omitempty"`
	Endpoints   []string `json:"endpoints,omitempty"`
	Prefix      string   `json:"prefix"`
	// SharedPrefix is set if watchstream serves all of a run's watches from one on the server.
	SharedPrefix bool `json:"shared_prefix,omitempty"`
	// Standby is set if watchstream keeps every watch on two members.
	Standby bool `json:"standby,omitempty"`
}

// Versions names the programs and the machine.
type Versions struct {
	Stress     string `json:"stress"`
	EtcdClient string `json:"etcd_client"`
	EtcdServer string `json:"etcd_server"`
	GRPC       string `json:"grpc"`
	Go         string `json:"go"`
	Platform   string `json:"platform"`
	CPUs       int    `json:"cpus"`
}

// A Run is one scenario on one client and transport.
type Run struct {
	Client    Client    `json:"client"`
	Transport Transport `json:"transport"`
	Verdict   Verdict   `json:"verdict"`
	// Reason is a sentence on any verdict but Pass.
	Reason string   `json:"reason,omitempty"`
	Notes  []string `json:"notes,omitempty"`

	Open     *Millis `json:"open_ms"`  // nil if the watches never all opened
	Clean    *Millis `json:"clean_ms"` // nil if the server's count was not seen to fall back
	Delivery Latency `json:"delivery"`
	NewWatch Latency `json:"new_watch"`

	Delivered int `json:"delivered"`
	Lost      int `json:"lost"`
	Repeated  int `json:"repeated"`

	// Silences are the long faults that the client only sat out. They qualify a Pass.
	Silences []Silence `json:"silences,omitempty"`
	// Fleet is nil in the other scenarios.
	Fleet *Fleet `json:"fleet,omitempty"`

	// Goroutines are those stuck in a hang, or left after the Watcher was closed.
	Goroutines []Goroutines `json:"goroutines,omitempty"`
	Timeline   Timeline     `json:"timeline"`
}

// Name is how a run is called in prose.
func (r Run) Name() string { return string(r.Client) + ", " + string(r.Transport) }

// A Silence is a fault to whose end the surviving watch delivered nothing.
type Silence struct {
	Fault  string `json:"fault"`
	At     Millis `json:"at_ms"`
	Length Millis `json:"length_ms"`
}

// Latency sums up the delays of events that arrived.
type Latency struct {
	Count int    `json:"count"`
	P50   Millis `json:"p50_ms"`
	P99   Millis `json:"p99_ms"`
	Max   Millis `json:"max_ms"`
	// Waiting is how long a hung run had waited for an event that never came.
	Waiting Millis `json:"waiting_ms,omitempty"`
}

// Goroutines counts the goroutines that wait at one place.
type Goroutines struct {
	Count int `json:"count"`
	// Side is "client" or "server".
	Side string `json:"side"`
	// Function is the function of the watch code that waits.
	Function string `json:"function"`
	// Location is its file and line.
	Location string `json:"location"`
	// WaitsIn is the call or channel operation that has not returned.
	WaitsIn string `json:"waits_in"`
}

// A Timeline is a run over time, counted from its start.
type Timeline struct {
	End    Millis  `json:"end_ms"`
	HungAt *Millis `json:"hung_at_ms,omitempty"`
	Marks  []Mark  `json:"marks,omitempty"`
	// Delivery and NewWatch hold the worst delay, in milliseconds, of each slice of time.
	Delivery []Point `json:"delivery,omitempty"`
	NewWatch []Point `json:"new_watch,omitempty"`
	// Watchers is the server's count. It is empty if the server does not tell.
	Watchers []Point `json:"watchers,omitempty"`
	// Logins is a fleet's count so far. Overdue is the age, in milliseconds, of the
	// write that any of its watches lacks.
	Logins  []Point `json:"logins,omitempty"`
	Overdue []Point `json:"overdue,omitempty"`
}

// A Mark is a moment at which the scenario did something to the client.
type Mark struct {
	At    Millis `json:"at_ms"`
	Label string `json:"label"`
}

// A Point is a value at a moment.
type Point struct {
	At    Millis  `json:"at_ms"`
	Value float64 `json:"value"`
}

// Progress is how far a run has come in its present phase.
type Progress struct {
	Phase string `json:"phase"`
	Done  int    `json:"done"`
	Total int    `json:"total"`
}
