package gateway

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// askTimeout is etcd's own limit on the read behind /health.
	askTimeout = 7 * time.Second
	// maxPage is far more than a member's /version or /health holds.
	maxPage = 64 << 10
)

// cluster asks etcd about itself. It needs both protocols: some endpoints speak only gRPC, and with
// authentication on, etcd tells its version and alarms to strangers only over HTTP.
type cluster struct {
	client *clientv3.Client
	dial   func(ctx context.Context, endpoint string) (net.Conn, error)
}

func (c *cluster) status(ctx context.Context) (*pb.StatusResponse, error) {
	return pb.NewMaintenanceClient(c.client.ActiveConnection()).Status(ctx, new(pb.StatusRequest))
}

func needsLogin(err error) bool {
	err = rpctypes.Error(err)
	return errors.Is(err, rpctypes.ErrUserEmpty) || errors.Is(err, rpctypes.ErrPermissionDenied) || errors.Is(err, rpctypes.ErrUserNotFound)
}

// firstPage asks all members for a page of JSON, and returns the first answer.
func firstPage[T versions | health](ctx context.Context, c *cluster, path string) (T, error) {
	type answer struct {
		page T
		err  error
	}
	var asking sync.WaitGroup
	defer asking.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	endpoints := c.client.Endpoints()
	answers := make(chan answer, len(endpoints))
	for _, endpoint := range endpoints {
		asking.Go(func() {
			var a answer
			a.err = c.get(ctx, endpoint, path, func(body []byte) error { return json.Unmarshal(body, &a.page) })
			answers <- a
		})
	}
	var last answer
	for range endpoints {
		if last = <-answers; last.err == nil {
			break
		}
	}
	return last.page, last.err
}

func (c *cluster) get(ctx context.Context, endpoint, path string, decode func([]byte) error) error {
	// The dialer knows where the member is and does its TLS, so the URL need not.
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost"+path, nil)
	if err != nil {
		return err
	}
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(context.Context, string, string) (net.Conn, error) { return c.dial(ctx, endpoint) },
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close() //nolint:errcheck // nothing was written
	isUnhealthy := request.URL.Path == "/health" && response.StatusCode == http.StatusServiceUnavailable
	if response.StatusCode != http.StatusOK && !isUnhealthy {
		return fmt.Errorf("a member answers %s", response.Status)
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxPage))
	if err != nil {
		return err
	}
	return decode(body)
}

func writeJSON[T versions | health | refusal](w http.ResponseWriter, code int, page T) {
	w.Header().Set("Content-Type", "application/json")
	body, _ := json.Marshal(page) // it has only strings and numbers
	w.WriteHeader(code)
	_, _ = w.Write(body) // it fails only if the client has gone
}
