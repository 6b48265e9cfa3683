package informer

import (
	"encoding/json"
	"fmt"
)

// JSON is a decode function for [NewTyped] that unmarshals the value into a T.
func JSON[T any](kv KeyValue) (T, error) {
	var object T
	err := json.Unmarshal([]byte(kv.Value), &object)
	return object, err
}

// A DecodeError reports a value for which the decode function failed, or it or
// an index function panicked. Its text is safe to log: it leaves out the cause,
// which may quote the value. Unwrap returns the cause.
type DecodeError struct {
	// Key and ModRevision identify the value.
	Key         string
	ModRevision int64

	cause error
}

// Error names the key, the revision and the type of the cause.
func (e *DecodeError) Error() string {
	return fmt.Sprintf("informer: the value of %q at revision %d does not decode (%T)", e.Key, e.ModRevision, e.cause)
}

// Unwrap returns the cause, whose text may quote the value.
func (e *DecodeError) Unwrap() error { return e.cause }

// panicError is a panic in a decode function or an index function.
type panicError struct{ error }

// decode never fails: the entry of a value that does not decode holds the error.
func (c *catalog[T]) decode(kv KeyValue) (e *entry[T]) {
	invalid := func(cause error) *entry[T] {
		return &entry[T]{Item: Item[T]{KV: kv}, err: &DecodeError{Key: kv.Key, ModRevision: kv.ModRevision, cause: cause}}
	}
	defer func() {
		if p := recover(); p != nil {
			e = invalid(panicError{fmt.Errorf("panic: %v", p)})
		}
	}()
	object, err := c.decodeValue(kv)
	if err != nil {
		return invalid(err)
	}
	e = &entry[T]{Item: Item[T]{KV: kv, Object: object}}
	for name, values := range c.indexes {
		for _, value := range values(object) {
			e.terms = append(e.terms, term{index: name, value: value})
		}
	}
	return e
}
