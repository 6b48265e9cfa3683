package memnet

import (
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func listen(t *testing.T) net.Listener {
	l, err := Listen(NewAddr())
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// connected runs test in a bubble, on the two ends of a connection.
func connected(t *testing.T, test func(t *testing.T, client, server net.Conn)) {
	synctest.Test(t, func(t *testing.T) {
		l := listen(t)
		client, err := Dial(t.Context(), l.Addr().String())
		require.NoError(t, err)
		server, err := l.Accept()
		require.NoError(t, err)
		test(t, client, server)
	})
}

func write(c net.Conn, text string) error {
	_, err := io.WriteString(c, text)
	return err
}

func readByte(c net.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

// begin calls f in the background, and returns once f has returned or waits.
func begin(f func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	synctest.Wait()
	return result
}

func TestBytesArriveAfterTheLatency(t *testing.T) {
	connected(t, func(t *testing.T, client, server net.Conn) {
		require.Equal(t, client.LocalAddr(), server.RemoteAddr())
		began := time.Now()
		require.NoError(t, write(client, "x"))
		require.NoError(t, readByte(server))
		require.Equal(t, latency, time.Since(began))
	})
}

func TestADeadlineEndsAReadThatWaitsAndCanBeLifted(t *testing.T) {
	connected(t, func(t *testing.T, client, server net.Conn) {
		read := begin(func() error { return readByte(client) })
		deadline := time.Now().Add(time.Minute)
		require.NoError(t, client.SetDeadline(deadline))
		var timeout net.Error
		require.ErrorAs(t, <-read, &timeout)
		require.True(t, timeout.Timeout())
		require.Equal(t, deadline, time.Now())
		require.ErrorIs(t, write(client, "x"), os.ErrDeadlineExceeded)

		require.NoError(t, client.SetDeadline(time.Time{}))
		require.NoError(t, write(server, "x"))
		require.NoError(t, readByte(client))
	})
}

func TestAHalfCloseEndsOneDirectionAfterItsBytes(t *testing.T) {
	connected(t, func(t *testing.T, client, server net.Conn) {
		require.NoError(t, write(client, "one, "))
		require.NoError(t, write(client, "two"))
		require.NoError(t, client.(*conn).CloseWrite())
		require.ErrorIs(t, write(client, "three"), net.ErrClosed)
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		require.Equal(t, "one, two", string(got))

		require.NoError(t, write(server, "x"))
		require.NoError(t, readByte(client))
	})
}

func TestCloseEndsTheWaitsOfBothEnds(t *testing.T) {
	connected(t, func(t *testing.T, client, server net.Conn) {
		own, other := begin(func() error { return readByte(client) }), begin(func() error { return readByte(server) })
		require.NoError(t, client.Close())
		require.ErrorIs(t, <-own, net.ErrClosed)
		require.Equal(t, io.EOF, <-other)
		require.ErrorIs(t, write(server, "x"), syscall.EPIPE)
	})
}

func TestAFullWindowHoldsAWriterUntilItsDeadlineOrARead(t *testing.T) {
	connected(t, func(t *testing.T, client, server net.Conn) {
		_, err := client.Write(make([]byte, window))
		require.NoError(t, err)
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(time.Minute)))
		require.ErrorIs(t, write(client, "x"), os.ErrDeadlineExceeded)

		require.NoError(t, client.SetWriteDeadline(time.Time{}))
		written := begin(func() error { return write(client, "x") })
		require.Empty(t, written)
		require.NoError(t, readByte(server))
		require.NoError(t, <-written)
	})
}

func TestAnAddressRefusesConnectionsWhileNobodyListens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		addr := NewAddr()
		for range 2 {
			_, err := Dial(t.Context(), addr)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)

			l, err := Listen(addr)
			require.NoError(t, err)
			_, err = Listen(addr)
			require.ErrorIs(t, err, syscall.EADDRINUSE)
			unaccepted, err := Dial(t.Context(), addr)
			require.NoError(t, err)

			require.NoError(t, l.Close())
			require.Equal(t, io.EOF, readByte(unaccepted))
			_, err = l.Accept()
			require.ErrorIs(t, err, net.ErrClosed)
		}
	})
}

func TestADialEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), latency)
		defer cancel()
		_, err := Dial(ctx, listen(t).Addr().String())
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestNoRealAddressIsOwned(t *testing.T) {
	require.True(t, Owns(NewAddr()))
	for _, addr := range []string{"", "127.0.0.1", "127.0.0.1:65535", "etcd.invalid:70000"} {
		require.False(t, Owns(addr), addr)
	}
}
