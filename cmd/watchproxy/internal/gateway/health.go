package gateway

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/status"
)

// health is etcd's page /health.
type health struct {
	Health string `json:"health"`
	Reason string `json:"reason"`
}

// serveHealth has the checks, parameters and reasons of etcd's.
func (c *cluster) serveHealth(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), askTimeout)
	defer cancel()
	query := r.URL.Query()
	reason := c.readFault(ctx, query.Get("serializable") == "true")
	if reason == "" {
		reason = c.alarm(ctx, query["exclude"])
	}
	if reason != "" {
		writeJSON(w, http.StatusServiceUnavailable, health{Health: "false", Reason: reason})
		return
	}
	writeJSON(w, http.StatusOK, health{Health: "true"})
}

// readFault returns why the cluster cannot serve a read, or "".
func (c *cluster) readFault(ctx context.Context, serializable bool) string {
	if !serializable {
		ctx = clientv3.WithRequireLeader(ctx)
	}
	read := &pb.RangeRequest{Key: []byte("health"), CountOnly: true, Serializable: serializable}
	_, err := pb.NewKVClient(c.client.ActiveConnection()).Range(ctx, read)
	switch {
	case err == nil || needsLogin(err): // etcd checks permissions after the quorum has answered
		return ""
	case errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader):
		return "RAFT NO LEADER"
	default:
		return "RANGE ERROR:" + status.Convert(err).Message()
	}
}

// alarm returns the first alarm that is not excluded, or "" if no member tells of one.
func (c *cluster) alarm(ctx context.Context, excluded []string) string {
	// Status has them without the write to Raft's log that listing them would take.
	member, err := c.status(ctx)
	if needsLogin(err) {
		query := url.Values{"serializable": {"true"}, "exclude": excluded}
		page, _ := firstPage[health](ctx, c, "/health?"+query.Encode())
		if strings.HasPrefix(page.Reason, "ALARM ") {
			return page.Reason
		}
	}
	if err != nil {
		return ""
	}
	for _, fault := range member.Errors {
		_, name, isAlarm := strings.Cut(fault, "alarm:")
		if name = strings.TrimSpace(name); isAlarm && !slices.Contains(excluded, name) {
			return "ALARM " + name
		}
	}
	return ""
}
