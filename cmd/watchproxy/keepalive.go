package main

import (
	"math"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
)

// keepaliveOptions take the place of those of serve.NewProxy. For the flags 0 means none, as in
// etcd, whereas to gRPC it would mean its own default.
func (f *flags) keepaliveOptions() []grpc.ServerOption {
	pings := keepalive.ServerParameters{Time: f.pingInterval, Timeout: f.pingTimeout}
	if f.pingInterval == 0 || f.pingTimeout == 0 {
		pings = keepalive.ServerParameters{Time: math.MaxInt64}
	}
	return []grpc.ServerOption{
		grpc.KeepaliveParams(pings),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: max(f.pingMinTime, time.Nanosecond), PermitWithoutStream: true}),
	}
}
