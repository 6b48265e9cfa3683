package servemetrics

import (
	"net"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"
)

func TestAConnectionCountsUntilItIsFirstClosed(t *testing.T) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer socket.Close() //nolint:errcheck // the test is over
	client, err := net.Dial("tcp", socket.Addr().String())
	require.NoError(t, err)
	defer client.Close() //nolint:errcheck // the test is over

	c := NewCollector()
	conn, err := c.Listener(socket).Accept()
	require.NoError(t, err)
	require.Equal(t, 1.0, testutil.ToFloat64(c.connections))
	require.NoError(t, conn.Close())
	require.Error(t, conn.Close())
	require.Zero(t, testutil.ToFloat64(c.connections))
}
