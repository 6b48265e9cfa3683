package result

// Skipped is the verdict on a learner, which serves no watches by design.
const Skipped Verdict = "skipped"

// A Cause is why an endpoint failed a check, in a form that suits a metric's label.
type Cause string

// The causes.
const (
	Unreachable    Cause = "unreachable"
	Silent         Cause = "silent"
	Certificate    Cause = "certificate"
	Login          Cause = "login"
	Permission     Cause = "permission"
	NoLeader       Cause = "no_leader"
	NoQuorum       Cause = "no_quorum"
	Behind         Cause = "behind"
	AnotherCluster Cause = "another_cluster"
	Withholds      Cause = "withholds"
	WrongEvents    Cause = "wrong_events"
	NoHistory      Cause = "no_history"
	NoProgress     Cause = "no_progress"
	OtherError     Cause = "error"
)

// A Check is what "stress check" found at one time.
type Check struct {
	Endpoints []Endpoint `json:"endpoints"`
	// Failures and Notes are sentences that concern no one endpoint.
	Failures []string `json:"failures,omitempty"`
	Notes    []string `json:"notes,omitempty"`
	// Writes counts those that were acknowledged. Without any, events went unchecked.
	Writes int    `json:"writes"`
	Took   Millis `json:"took_ms"`
}

// Count returns the number of endpoints with that verdict.
func (c Check) Count(verdict Verdict) (n int) {
	for _, e := range c.Endpoints {
		if e.Verdict == verdict {
			n++
		}
	}
	return n
}

// Passed reports whether nothing failed.
func (c Check) Passed() bool { return len(c.Failures) == 0 && c.Count(Fail) == 0 }

// An Endpoint is one row of a check. What could not be learned is empty or nil.
type Endpoint struct {
	Endpoint string  `json:"endpoint"`
	Verdict  Verdict `json:"verdict"`
	Cause    Cause   `json:"cause,omitempty"`
	// Reason is a sentence that names the endpoint and the cause.
	Reason string   `json:"reason,omitempty"`
	Notes  []string `json:"notes,omitempty"`

	// The ids are in hexadecimal, as etcdctl prints them. Leader may also be "none".
	Cluster string `json:"cluster,omitempty"`
	Member  string `json:"member,omitempty"`
	Leader  string `json:"leader,omitempty"`
	Version string `json:"version,omitempty"`

	Behind *int64  `json:"revisions_behind"`
	Open   *Millis `json:"open_ms"`
	// Event is the longest time from before a write until its event.
	Event *Millis `json:"event_ms"`
}
