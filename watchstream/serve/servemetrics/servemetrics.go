// Package servemetrics exports a proxy's calls and connections to Prometheus. Calls have etcd's own
// grpc_server_ names and labels, so etcd's dashboards and alerts apply. It is a package of its own so
// that serve does not link Prometheus.
package servemetrics

import (
	"net"
	"path"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Collector measures the proxy that has its [Collector.ServerOption], and the connections of its
// [Collector.Listener]. Calls that etcd does not have are counted together, as the method "unknown",
// so a client cannot add series.
type Collector struct {
	started, handled, received, sent *prometheus.CounterVec
	seconds                          *prometheus.HistogramVec
	connections                      prometheus.Gauge

	// A method has no series until it is first called.
	methods map[string]func() *series
	unknown func() *series
}

// series is the metrics of one method.
type series struct {
	started, received, sent, succeeded prometheus.Counter
	handled                            *prometheus.CounterVec // by code
	seconds                            prometheus.Observer
}

// NewCollector returns a collector for one proxy.
func NewCollector() *Collector {
	labels := []string{"grpc_type", "grpc_service", "grpc_method"}
	counter := func(name, help string, more ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: "grpc_server_" + name, Help: help}, append(more, labels...))
	}
	c := &Collector{
		started:  counter("started_total", "Calls that have started."),
		handled:  counter("handled_total", "Calls that have ended, by their code.", "grpc_code"),
		received: counter("msg_received_total", "Messages received from clients."),
		sent:     counter("msg_sent_total", "Messages sent to clients."),
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "grpc_server_handling_seconds", Help: "How long calls took, with their time in etcd.",
		}, labels),
		connections: prometheus.NewGauge(prometheus.GaugeOpts{Name: "watchstream_connections", Help: "Open connections of clients."}),
		methods:     make(map[string]func() *series),
	}
	for name, info := range wire.Methods() {
		c.methods[name] = c.seriesOf(typeOf(info), path.Dir(name)[1:], info.Name)
	}
	c.unknown = c.seriesOf("bidi_stream", "unknown", "unknown")
	return c
}

func typeOf(m grpc.MethodInfo) string {
	switch {
	case m.IsClientStream && m.IsServerStream:
		return "bidi_stream"
	case m.IsClientStream:
		return "client_stream"
	case m.IsServerStream:
		return "server_stream"
	default:
		return "unary"
	}
}

func (c *Collector) seriesOf(kind, service, method string) func() *series {
	return sync.OnceValue(func() *series {
		labels := prometheus.Labels{"grpc_type": kind, "grpc_service": service, "grpc_method": method}
		handled := c.handled.MustCurryWith(labels)
		return &series{
			started: c.started.With(labels), received: c.received.With(labels), sent: c.sent.With(labels),
			succeeded: handled.WithLabelValues(codes.OK.String()), handled: handled, seconds: c.seconds.With(labels),
		}
	})
}

// ServerOption is for the ServerOptions of a serve.ProxyConfig. It measures the calls that gRPC serves as
// streams, which for a proxy is all of them.
func (c *Collector) ServerOption() grpc.ServerOption {
	return grpc.ChainStreamInterceptor(func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
		method, known := c.methods[info.FullMethod]
		if !known {
			method = c.unknown
		}
		s, began := method(), time.Now()
		s.started.Inc()
		err := handle(server, &countedStream{stream, s})
		s.end(err, time.Since(began))
		return err
	})
}

func (s *series) end(err error, took time.Duration) {
	s.seconds.Observe(took.Seconds())
	if err == nil {
		s.succeeded.Inc()
		return
	}
	code := status.Code(err)
	if code > codes.Unauthenticated { // the last that gRPC defines
		code = codes.Unknown
	}
	s.handled.WithLabelValues(code.String()).Inc()
}

type countedStream struct {
	grpc.ServerStream
	series *series
}

func (s *countedStream) RecvMsg(m any) error {
	err := s.ServerStream.RecvMsg(m)
	if err == nil {
		s.series.received.Inc()
	}
	return err
}

func (s *countedStream) SendMsg(m any) error {
	err := s.ServerStream.SendMsg(m)
	if err == nil {
		s.series.sent.Inc()
	}
	return err
}

// Listener returns l with its connections counted.
func (c *Collector) Listener(l net.Listener) net.Listener { return countedListener{l, c.connections} }

func (c *Collector) parts() []prometheus.Collector {
	return []prometheus.Collector{c.started, c.handled, c.received, c.sent, c.seconds, c.connections}
}

// Describe implements [prometheus.Collector].
func (c *Collector) Describe(descs chan<- *prometheus.Desc) {
	for _, part := range c.parts() {
		part.Describe(descs)
	}
}

// Collect implements [prometheus.Collector].
func (c *Collector) Collect(samples chan<- prometheus.Metric) {
	for _, part := range c.parts() {
		part.Collect(samples)
	}
}
