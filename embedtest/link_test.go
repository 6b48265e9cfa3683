package embedtest_test

import (
	"crypto/rand"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/embedtest"
)

// silence is how long a test listens for something that must not happen.
const silence = 500 * time.Millisecond

// echoLink returns a link to a server that sends back what it gets.
func echoLink(tb testing.TB) *embedtest.Link {
	l, err := embedtest.Listen()
	require.NoError(tb, err)
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			serving.Go(func() {
				_, _ = io.Copy(conn, conn)
				_ = conn.Close()
			})
		}
	})
	link, err := embedtest.NewLink(l.Addr().String())
	require.NoError(tb, err)
	tb.Cleanup(func() {
		require.NoError(tb, link.Close())
		require.NoError(tb, l.Close())
		serving.Wait()
	})
	return link
}

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

type echoConn struct {
	halfCloser
	tb testing.TB
}

func dial(tb testing.TB, link *embedtest.Link) echoConn {
	conn, err := embedtest.Dial(tb.Context(), link.Endpoint())
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = conn.Close() })
	return echoConn{conn.(halfCloser), tb}
}

func (c echoConn) send() {
	_, err := c.Write([]byte{1})
	require.NoError(c.tb, err)
}

func (c echoConn) receive(timeout time.Duration) error {
	require.NoError(c.tb, c.SetReadDeadline(time.Now().Add(timeout)))
	return second(c.Read(make([]byte, 1)))
}

func (c echoConn) requireEcho() {
	c.send()
	require.NoError(c.tb, c.receive(patience))
}

func (c echoConn) requireNoEcho() {
	c.send()
	require.ErrorIs(c.tb, c.receive(silence), os.ErrDeadlineExceeded)
}

// roundTrip sends size random bytes and its end, and checks all that comes back.
func (c echoConn) roundTrip(size int) time.Duration {
	sent := make([]byte, size)
	_, _ = rand.Read(sent)
	began := time.Now()
	require.NoError(c.tb, c.SetDeadline(began.Add(patience)))
	go func() {
		_, _ = c.Write(sent) // a failure shows in what comes back
		_ = c.CloseWrite()
	}()
	got, err := io.ReadAll(c)
	require.NoError(c.tb, err)
	require.True(c.tb, string(sent) == string(got), "the bytes differ")
	return time.Since(began)
}

func TestDelayAppliesEachWayAndOverlaps(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const oneWay = 250 * time.Millisecond
		link := echoLink(t)
		link.SetDelay(oneWay)
		took := dial(t, link).roundTrip(12 << 20)
		require.GreaterOrEqual(t, took, 2*oneWay)
		require.Less(t, took, 3*oneWay)
	})
}

func TestRateSlowsALink(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		link := echoLink(t)
		link.SetRate(100_000)
		require.InDelta(t, 5, dial(t, link).roundTrip(500_000).Seconds(), 0.1)
	})
}

func TestEndingADelayOrRateReleasesWhatItHeld(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		link := echoLink(t)
		conn := dial(t, link)
		link.SetDelay(time.Hour)
		conn.requireNoEcho()
		link.SetDelay(0)
		require.NoError(t, conn.receive(patience))

		link.SetRate(1)
		conn.requireEcho()
		conn.requireNoEcho()
		link.SetRate(0)
		require.NoError(t, conn.receive(patience))
		conn.roundTrip(1 << 20)
	})
}

func TestDropClosesOnlyCurrentConnections(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		link := echoLink(t)
		old := dial(t, link)
		old.requireEcho()
		link.Drop()
		require.ErrorIs(t, old.receive(patience), io.EOF)
		dial(t, link).requireEcho()
	})
}

func TestABlackHoleSilencesAllConnectionsUntilHealed(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		link := echoLink(t)
		old := dial(t, link)
		old.requireEcho()
		link.Blackhole()
		young := dial(t, link)
		old.requireNoEcho()
		young.requireNoEcho()
		link.Heal()
		require.NoError(t, old.receive(patience))
		require.NoError(t, young.receive(patience))
	})
}

func TestFreezeSilencesOnlyCurrentConnections(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		link := echoLink(t)
		old := dial(t, link)
		old.requireEcho()
		link.Freeze()
		dial(t, link).requireEcho()
		old.requireNoEcho()
		link.Heal()
		require.NoError(t, old.receive(patience))
	})
}

func TestALinkPushesBackOnItsSender(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*embedtest.Link){
		"unread":     func(*embedtest.Link) {},
		"delayed":    func(l *embedtest.Link) { l.SetDelay(time.Hour) },
		"black hole": (*embedtest.Link).Blackhole,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				link := echoLink(t)
				conn := dial(t, link)
				conn.requireEcho()
				fault(link)
				var err error
				for mib, buf := 0, make([]byte, 1<<20); err == nil; mib++ {
					require.Less(t, mib, 40, "more than the link and the network may hold")
					require.NoError(t, conn.SetWriteDeadline(time.Now().Add(3*silence)))
					_, err = conn.Write(buf)
				}
				require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			})
		})
	}
}

func TestALinkRelaysAndDropsRealSockets(t *testing.T) {
	t.Parallel()
	link := echoLink(t)
	dial(t, link).roundTrip(1 << 20)
	conn := dial(t, link)
	require.IsType(t, new(net.TCPConn), conn.halfCloser)
	conn.requireEcho()
	link.Drop()
	require.ErrorIs(t, conn.receive(patience), io.EOF)
}

func TestNewLinkNamesWhatIsWrongWithATarget(t *testing.T) {
	t.Parallel()
	for target, want := range map[string]string{
		"":               "want host:port",
		"127.0.0.1":      "want host:port",
		"127.0.0.1:0":    "the port must be",
		"127.0.0.1:x":    "the port must be",
		"etcd.invalid:1": "must be a loopback address",
	} {
		require.ErrorContains(t, second(embedtest.NewLink(target)), want, target)
	}
}

func TestAWatchOverTLSSurvivesADropAndARestartBehindALink(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithTLS())
		link, err := embedtest.NewLink("https://" + c.Member(0).Endpoint())
		require.NoError(t, err)
		defer func() { require.NoError(t, link.Close()) }()
		require.Contains(t, link.Endpoint(), "https://")

		ch := newClient(t, c, embedtest.Via(link.Endpoint())).Watch(t.Context(), "k")
		requireEvent(t, ch, put(t, c.Client(), "k"))
		link.Drop()
		requireEvent(t, ch, put(t, c.Client(), "k"))
		require.NoError(t, c.Member(0).Restart(within(t, patience)))
		requireEvent(t, ch, put(t, c.Client(), "k"))
	})
}

func BenchmarkLinkRoundTrip(b *testing.B) {
	for _, oneWay := range []time.Duration{0, time.Millisecond, 20 * time.Millisecond} {
		b.Run((2 * oneWay).String(), func(b *testing.B) {
			link := echoLink(b)
			link.SetDelay(oneWay)
			conn := dial(b, link)
			for b.Loop() {
				conn.requireEcho()
			}
		})
	}
}
