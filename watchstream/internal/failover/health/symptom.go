package health

// Symptom is what seems to be wrong with a member or a stream.
type Symptom uint8

// The symptoms of members, and then those of streams.
const (
	None Symptom = iota
	Behind
	Leaderless
	Defragmenting
	Silent
	Learner
	Foreign

	Unconnected
	Unanswered
)

// String names the symptom in a word or two.
func (s Symptom) String() string {
	return [...]string{
		None: "well", Behind: "behind", Leaderless: "no leader", Defragmenting: "defragmenting", Silent: "silent",
		Learner: "learner", Foreign: "another cluster", Unconnected: "unreachable", Unanswered: "unanswered",
	}[s]
}

// Trouble is the symptom of a stream, as an error.
type Trouble Symptom

func (t Trouble) Error() string {
	return "watchstream: the stream " + [...]string{
		None:          "is healthy",
		Behind:        "is on a member that stays behind the cluster",
		Leaderless:    "is on a member that has no contact with a leader",
		Defragmenting: "is on a member that is defragmenting",
		Silent:        "has stopped answering",
		Learner:       "is on a learner",
		Foreign:       "is on a member of another cluster",
		Unconnected:   "cannot connect",
		Unanswered:    "gets no answer to its requests",
	}[t]
}

// severity orders symptoms by how much a member that has one can still do. Lower is better.
func (s Symptom) severity() int {
	switch s {
	case None:
		return 0
	case Behind, Leaderless, Defragmenting:
		return 1
	case Silent:
		return 2
	case Learner:
		return 3
	default:
		return 4
	}
}
