package result

// A Fleet is what many clients cost the cluster, and how they came through each
// fault. A field is nil if the run ended before that phase.
type Fleet struct {
	Open      *Phase `json:"open"`
	Quiet     *Phase `json:"quiet"`
	Drop      *Phase `json:"drop"`
	Partition *Phase `json:"partition"`
	// IdleRate is the mean of each client's requests a second in the quiet phase.
	IdleRate *float64 `json:"idle_requests_per_second"`
}

// A Phase is one part of a fleet's run.
type Phase struct {
	// Logins is the sum over all clients, and MostLogins the highest of one.
	Logins     int `json:"logins"`
	MostLogins int `json:"most_logins"`
	// Took is the time until every watch had the phase's event or, if any is
	// Silent, until the wait was given up. For the quiet phase it is the length.
	Took Millis `json:"took_ms"`
	// Hit counts the watches that the phase's fault struck.
	Hit int `json:"hit"`
	// Silent counts the watches that did not get the phase's event.
	Silent int `json:"silent"`
}
