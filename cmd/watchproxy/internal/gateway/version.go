package gateway

import (
	"context"
	"fmt"
	"net/http"

	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// versions is etcd's page /version. Servers before 3.6 have no storage version.
type versions struct {
	Server  string `json:"etcdserver"`
	Cluster string `json:"etcdcluster"`
	Storage string `json:"storage,omitempty"`
}

// serveVersion gives etcd's version and not the proxy's, as clients choose their requests by it.
func (c *cluster) serveVersion(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), askTimeout)
	defer cancel()
	page, err := c.versions(ctx)
	if err != nil {
		refuse(w, status.Newf(codes.Unavailable, "cannot get etcd's version: %v", err))
		return
	}
	writeJSON(w, http.StatusOK, page)
}

// versions prefers a member's own page, which needs no login and has the cluster's version.
func (c *cluster) versions(ctx context.Context) (versions, error) {
	pageCtx, cancel := context.WithTimeout(ctx, askTimeout/2)
	defer cancel()
	page, pageErr := firstPage[versions](pageCtx, c, "/version")
	if pageErr == nil {
		return page, nil
	}
	// Members that have --listen-client-http-urls speak only gRPC at their endpoints.
	member, err := c.status(ctx)
	if err != nil {
		return versions{}, fmt.Errorf("over HTTP: %w; over gRPC: %w", pageErr, err)
	}
	return versions{Server: member.Version, Cluster: version.Cluster(member.Version) + ".0", Storage: member.StorageVersion}, nil
}
