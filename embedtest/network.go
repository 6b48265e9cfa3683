package embedtest

import (
	"context"
	"errors"
	"net"

	"github.com/watchstream/etcdwatch/embedtest/internal/bubble"
	"github.com/watchstream/etcdwatch/embedtest/internal/memnet"
)

const anyLoopbackPort = "127.0.0.1:0"

// Listen listens on a free loopback port, or in virtual time on a new address in memory. It is for
// a test's own servers, which can then be reached with [Dial] or through a [Link].
func Listen() (net.Listener, error) { return listenAt(freeAddr()) }

// Dial connects to a member, a link, a proxy or a listener from [Listen], in real or virtual time.
// It fits grpc.WithContextDialer.
func Dial(ctx context.Context, addr string) (net.Conn, error) {
	if err := checkSide(memnet.Owns(addr)); err != nil {
		return nil, failed("dial "+addr, err)
	}
	if memnet.Owns(addr) {
		return memnet.Dial(ctx, addr)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", addr)
}

// checkSide returns an error unless the caller runs in the same kind of time as what it is about to use.
// Going on would stop a bubble's clock for good, or crash the process.
func checkSide(virtual bool) error {
	switch inside := bubble.Inside(); {
	case virtual && !inside:
		return errors.New("it was started inside synctest.Test, and cannot be used outside")
	case !virtual && inside:
		return errors.New("it was started outside synctest.Test, and cannot be used inside")
	default:
		return nil
	}
}

func freeAddr() string {
	if bubble.Inside() {
		return memnet.NewAddr()
	}
	return anyLoopbackPort
}

func listenAt(addr string) (net.Listener, error) {
	if memnet.Owns(addr) {
		return memnet.Listen(addr)
	}
	return net.Listen("tcp", addr)
}

// A halfCloser is a connection from [Dial] or [Listen].
type halfCloser interface {
	net.Conn
	CloseWrite() error
}
