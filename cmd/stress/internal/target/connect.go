package target

import (
	"context"
	"fmt"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

// A ConnectError says why there is no connection.
type ConnectError struct {
	// Silent is set if the attempt was neither answered nor refused.
	Silent bool
	// Certificate is set if either side rejected the other's, or ours cannot be read.
	Certificate bool

	reason string
}

func (e *ConnectError) Error() string { return e.reason }

// Connect returns a client that has reached an endpoint and has not logged in, or a [*ConnectError].
// The client repeats no call.
//
// It makes a call that does not wait for a connection. etcd's own calls do, and then
// report only their deadline and not what went wrong.
func (c Config) Connect(ctx context.Context, opts ...grpc.DialOption) (*clientv3.Client, error) {
	bare := Config{Endpoints: c.Endpoints, CACert: c.CACert, Cert: c.Cert, Key: c.Key}
	tlsConfig, err := bare.TLS()
	if err != nil {
		return nil, &ConnectError{Certificate: true, reason: err.Error()}
	}
	client, err := bare.NewClient(append([]grpc.DialOption{grpc.WithUnaryInterceptor(callOnce)}, opts...)...)
	if err != nil {
		return nil, &ConnectError{reason: err.Error()}
	}

	ctx, cancel := context.WithTimeout(ctx, c.DialTimeout)
	defer cancel()
	health := grpc_health_v1.NewHealthClient(client.ActiveConnection())
	_, err = health.Check(ctx, &grpc_health_v1.HealthCheckRequest{}, grpc.WaitForReady(false))
	switch s := status.Convert(err); {
	case err != nil && ctx.Err() != nil, s.Code() == codes.DeadlineExceeded:
		err = &ConnectError{Silent: true, reason: fmt.Sprintf("no answer within --dial-timeout (%v)", c.DialTimeout)}
	case s.Code() != codes.Unavailable, strings.HasPrefix(s.Message(), "etcdserver: "):
		// A refusal is an answer too, such as a learner's.
		return client, nil
	default:
		err = connectionFault(s.Message(), tlsConfig != nil, c.Cert != "")
	}
	_ = client.Close()
	return nil, err
}

// callOnce replaces etcd's interceptor, which would send a call with an outdated token a hundred times.
func callOnce(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	return invoke(ctx, method, req, reply, conn, opts...)
}

// connectionFault takes the cause out of gRPC's wrapping, and adds a hint where
// the cause says little.
func connectionFault(message string, encrypted, hasCert bool) *ConnectError {
	if _, cause, ok := strings.Cut(message, `desc = "`); ok {
		message = strings.ReplaceAll(strings.TrimSuffix(cause, `"`), `\"`, `"`)
	}
	message = strings.TrimPrefix(message, "transport: ")
	message = strings.TrimPrefix(message, "Error while dialing: ")
	fault := &ConnectError{reason: message, Certificate: strings.Contains(message, "tls: ")}
	switch hungUp := strings.Contains(message, "server preface") || strings.Contains(message, "write tcp"); {
	case hungUp && !encrypted:
		fault.reason += " (if the server uses TLS, give --cacert or https://)"
	case hungUp && !hasCert:
		fault.reason += " (if the server wants a client certificate, give --cert and --key)"
	}
	return fault
}
