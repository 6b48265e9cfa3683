package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc"
)

// ownVersion is the tag or commit that Go has stamped on this build.
func ownVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

func versionLine() string {
	return fmt.Sprintf("watchproxy %s, etcd client %s, gRPC %s, %s, %s/%s",
		ownVersion(), version.Version, grpc.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}
