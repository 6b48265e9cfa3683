package informer_test

// The tests that need etcd are in watchstream/internal/tests/informer.

import (
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
