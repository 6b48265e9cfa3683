package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// versions describes this build, and the server that it embeds.
func versions() result.Versions {
	v := result.Versions{
		Stress:     "(devel)",
		EtcdClient: version.Version,
		EtcdServer: version.Version,
		GRPC:       grpc.Version,
		Go:         runtime.Version(),
		Platform:   runtime.GOOS + "/" + runtime.GOARCH,
		CPUs:       runtime.GOMAXPROCS(0),
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		v.Stress = info.Main.Version
	}
	return v
}

func versionLine() string {
	v := versions()
	return fmt.Sprintf("%s, etcd %s, gRPC %s, %s, %s", v.Stress, v.EtcdClient, v.GRPC, v.Go, v.Platform)
}
