package discovery

import (
	"encoding/json"
	"errors"

	"go.etcd.io/etcd/client/v3/naming/endpoints"
)

// Go's own errors quote the input, and values must stay out of logs.
var (
	errNotARecord = errors.New("the value is not a JSON object with a string as its Addr")
	errNoAddress  = errors.New("the record has no Addr")
)

// encode returns the value that etcd's endpoints.Manager would write.
func encode(endpoint endpoints.Endpoint) (string, error) {
	value, err := json.Marshal(struct {
		Op endpoints.Operation
		endpoints.Endpoint
	}{endpoints.Add, endpoint})
	return string(value), err
}

// decode returns a record's address, which is all that etcd's resolver passes to gRPC.
func decode(value string) (addr string, err error) {
	var record struct{ Addr string }
	if json.Unmarshal([]byte(value), &record) != nil {
		return "", errNotARecord
	}
	if record.Addr == "" {
		return "", errNoAddress
	}
	return record.Addr, nil
}
