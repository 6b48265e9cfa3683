// Package gateway is the HTTP side of etcd's client port: the JSON gateway, /version and /health.
//
// A JSON request becomes a call to the proxy's own gRPC server, so it has the permissions and limits
// of any other call, and its watches are shared.
package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	etcdgw "go.etcd.io/etcd/api/v3/etcdserverpb/gw"
	clientv3 "go.etcd.io/etcd/client/v3"
	electiongw "go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb/gw"
	lockgw "go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb/gw"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
)

// Config is what the gateway needs of the proxy.
type Config struct {
	// Etcd answers /version and /health.
	Etcd *clientv3.Client
	// DialMember connects to one of Etcd's endpoints, with TLS if it needs that.
	DialMember func(ctx context.Context, endpoint string) (net.Conn, error)
	// Relay connects to the proxy's gRPC server on behalf of a client.
	Relay func(client net.Conn) (net.Conn, error)
	// MaxRequestBytes and MaxStreams are the limits of that server.
	MaxRequestBytes, MaxStreams int
}

// NewServer returns the server for the connections that do not speak gRPC.
func NewServer(cfg Config) (*http.Server, error) {
	calls, err := newCalls()
	if err != nil {
		return nil, fmt.Errorf("JSON gateway: %w", err)
	}
	api := refuseBrowsers(introduce(limitBodies(calls, cfg.MaxRequestBytes)))
	cluster := &cluster{client: cfg.Etcd, dial: cfg.DialMember}

	mux := http.NewServeMux()
	mux.Handle("/v3/", api)
	mux.HandleFunc("/v3beta/", func(w http.ResponseWriter, r *http.Request) {
		r = r.Clone(r.Context())
		r.URL.Path = strings.Replace(r.URL.Path, "/v3beta/", "/v3/", 1)
		api.ServeHTTP(w, r)
	})
	mux.HandleFunc("GET /version", cluster.serveVersion)
	mux.HandleFunc("GET /health", cluster.serveHealth)

	protocols := new(http.Protocols)
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	links := &links{relay: cfg.Relay, byConn: make(map[net.Conn]*link)}
	return &http.Server{
		Handler: mux, ConnContext: links.open, ConnState: links.follow,
		Protocols: protocols, HTTP2: &http.HTTP2Config{MaxConcurrentStreams: cfg.MaxStreams},
		ReadHeaderTimeout: 10 * time.Second,
	}, nil
}

// newCalls returns etcd's generated handlers, with the JSON options of etcd's server.
func newCalls() (http.Handler, error) {
	mux := runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, marshaler{&runtime.JSONPb{
			MarshalOptions:   protojson.MarshalOptions{UseProtoNames: true},
			UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: true},
		}}),
		runtime.WithDisablePathLengthFallback(), // it would read the body as a form
		runtime.WithErrorHandler(func(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
			runtime.DefaultHTTPErrorHandler(ctx, mux, m, w, r, reason(ctx, err).Err())
		}),
		runtime.WithStreamErrorHandler(reason),
	)
	conn, err := newDispatcher()
	if err != nil {
		return nil, err
	}
	for _, register := range []func(context.Context, *runtime.ServeMux, *grpc.ClientConn) error{
		etcdgw.RegisterKVHandler, etcdgw.RegisterWatchHandler, etcdgw.RegisterLeaseHandler,
		etcdgw.RegisterClusterHandler, etcdgw.RegisterMaintenanceHandler, etcdgw.RegisterAuthHandler,
		lockgw.RegisterLockHandler, electiongw.RegisterElectionHandler,
	} {
		err = errors.Join(err, register(context.Background(), mux, conn))
	}
	return mux, err
}

// refuseBrowsers keeps a web page from writing to a proxy on its visitor's loopback, which it could
// not do with gRPC. A browser sends Origin with every POST, and other clients do not.
func refuseBrowsers(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Origin") != "" {
			refuse(w, status.New(codes.PermissionDenied, "watchproxy does not serve web pages, and this request has an Origin header"))
			return
		}
		next.ServeHTTP(w, r)
	})
}
