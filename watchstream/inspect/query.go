package inspect

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

const (
	defaultLimit = 100
	maxLimit     = 10_000
)

type query struct {
	// prefix is as it was given. unescaped is what it means if it was copied from the page.
	prefix, unescaped string
	limit             int
	json              bool
}

func parseQuery(raw string) (query, error) {
	q := query{limit: defaultLimit}
	for pair := range strings.SplitSeq(raw, "&") { // one at a time, so that the error can name it
		if _, err := url.ParseQuery(pair); err != nil {
			name, _, _ := strings.Cut(pair, "=")
			return q, fmt.Errorf("the parameter %q is not properly encoded: %w", name, err)
		}
	}
	values, err := url.ParseQuery(raw)
	if err != nil {
		return q, err
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if len(values[name]) > 1 {
			return q, fmt.Errorf("the parameter %q is given more than once", name)
		}
		if err := q.set(name, values.Get(name)); err != nil {
			return q, err
		}
	}
	return q, nil
}

// set takes an empty value for the default, as that is what a form sends.
func (q *query) set(name, value string) error {
	switch name {
	case "prefix":
		q.prefix, q.unescaped = value, unescape(value)
	case "limit":
		if n, err := strconv.Atoi(value); err == nil && n >= 1 && n <= maxLimit {
			q.limit = n
		} else if value != "" {
			return fmt.Errorf("limit is %q: pass a number from 1 to %d", value, maxLimit)
		}
	case "format":
		if q.json = value == "json"; !q.json && value != "html" && value != "" {
			return fmt.Errorf("format is %q: pass html or json", value)
		}
	default:
		return fmt.Errorf("there is no parameter %q: use prefix, limit or format", name)
	}
	return nil
}

func (q *query) matches(key string) bool {
	return strings.HasPrefix(key, q.prefix) || strings.HasPrefix(key, q.unescaped)
}
