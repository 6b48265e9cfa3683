package inspect

import (
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
)

// ended is a watch that has ended with an error.
type ended struct {
	Time     time.Time `json:"time"`
	Key      string    `json:"key"`
	RangeEnd string    `json:"range_end"`
	Kind     string    `json:"kind"`
	Client   string    `json:"client"`
	Reason   string    `json:"reason"`
	Error    string    `json:"error"`
}

func (s *snapshot) listEnded(latest []delivery.EndedWatch, q query) {
	s.Ended = []ended{}
	for _, w := range latest {
		if q.matches(w.Key) && len(s.Ended) < q.limit {
			s.Ended = append(s.Ended, ended{
				Time: w.Time.UTC(), Key: text(w.Key), RangeEnd: text(w.End), Kind: kind(w.Key, w.End),
				Client: text(w.Client), Reason: w.Reason.String(), Error: text(w.Message()),
			})
		}
	}
}
