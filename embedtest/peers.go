package embedtest

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver/api/rafthttp"
	"go.etcd.io/etcd/server/v3/lease/leasehttp"
)

// What this file knows of etcd's peer protocol. A member receives by asking each
// peer for two endless responses: one for log entries and one for the rest.
const (
	senderHeader    = "X-PeerURLs"
	entryStreamPath = "/raft/stream/msgapp/"
	streamKeepalive = "\x00" // a whole message on the entry stream
)

type connKey struct{}

// A peerGate stands before a member's peer handler and applies the faults of
// both ends of each request.
type peerGate struct {
	member *Member
	next   http.Handler
}

func newPeerServer(ctx context.Context, m *Member, next http.Handler) *http.Server {
	return &http.Server{
		Handler:     peerGate{m, next},
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
	}
}

func (g peerGate) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	caller := g.member.cluster.memberAt(r.Header.Get(senderHeader))
	if caller == nil { // probes and version checks do not say who asks
		caller = g.member
	}
	isStream := strings.HasPrefix(r.URL.Path, rafthttp.RaftStreamPrefix)
	from, to := caller, g.member
	if isStream {
		from, to = to, from
	}
	cut := func() bool { return !from.reaches(to) }
	if r.URL.Path == rafthttp.RaftSnapshotPrefix {
		_, _ = newLine(g.member.lagShape).await(r.Context(), time.Now(), time.Time{})
	}
	if strings.HasPrefix(r.URL.Path, leasehttp.LeasePrefix) {
		_, _ = newLine(g.member.forwardingShape).await(r.Context(), time.Now(), time.Time{})
	}
	if isStream {
		// A peer that is refused asks again ten times a second, which makes a long partition costly in virtual time.
		from.awaitReach(r.Context(), to)
	}
	if cut() || r.Context().Err() != nil {
		panic(http.ErrAbortHandler)
	}
	if !isStream {
		g.next.ServeHTTP(w, r)
		return
	}

	stream := &peerStream{ResponseWriter: w, cut: cut, conn: r.Context().Value(connKey{}).(net.Conn)}
	if strings.HasPrefix(r.URL.Path, entryStreamPath) {
		serveLagged(g.next, stream, r, newLine(caller.lagShape))
	} else {
		g.next.ServeHTTP(stream, r)
	}
}

// A peerStream is a response that breaks at its first write across a partition.
type peerStream struct {
	http.ResponseWriter
	cut  func() bool
	conn net.Conn
}

func (s *peerStream) Write(p []byte) (int, error) {
	if s.cut() {
		_ = s.conn.Close()
		return 0, net.ErrClosed
	}
	return s.ResponseWriter.Write(p)
}

func (s *peerStream) Flush() { s.ResponseWriter.(http.Flusher).Flush() }

// A laggedStream sends log entries through a line. Heartbeats travel on the
// other stream, so the receiver keeps its leader however long the lag is.
type laggedStream struct {
	*peerStream
	ctx     context.Context
	line    *line
	pending bytes.Buffer
	started chan struct{} // closed once the header is out
}

func serveLagged(next http.Handler, stream *peerStream, r *http.Request, l *line) {
	ctx, cancel := context.WithCancel(r.Context())
	s := &laggedStream{peerStream: stream, ctx: ctx, line: l, started: make(chan struct{})}
	out := &flushingWriter{stream: stream}
	var sending sync.WaitGroup
	sending.Go(func() {
		defer cancel()
		_ = l.deliver(ctx, out) // etcd learns of a failure from its next Write
	})
	sending.Go(func() { keepAlive(ctx, s.started, out) })

	next.ServeHTTP(s, r)

	cancel()
	select {
	case <-s.started:
		_ = stream.conn.Close() // a write may be blocked on it
		sending.Wait()
	default: // a refusal, whose text etcd's peers act on
		sending.Wait()
		_, _ = s.pending.WriteTo(stream)
	}
}

func (s *laggedStream) Write(p []byte) (int, error) {
	if err := s.ctx.Err(); err != nil {
		return 0, err
	}
	return s.pending.Write(p)
}

// Flush is called for the header and then only between messages, so each chunk
// on the line is whole and a keepalive may go between any two.
func (s *laggedStream) Flush() {
	select {
	case <-s.started:
	default:
		s.peerStream.Flush()
		close(s.started)
	}
	if s.pending.Len() > 0 {
		_ = s.line.put(s.ctx, bytes.Clone(s.pending.Bytes())) // the next Write fails too
		s.pending.Reset()
	}
}

// keepAlive stops the receiver from giving up on a stream whose lag is longer
// than its read timeout.
func keepAlive(ctx context.Context, started <-chan struct{}, w io.Writer) {
	select {
	case <-started:
	case <-ctx.Done():
		return
	}
	for {
		select {
		case <-time.After(rafthttp.ConnReadTimeout / 5):
			if _, err := io.WriteString(w, streamKeepalive); err != nil {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

type flushingWriter struct {
	mu     sync.Mutex
	stream *peerStream
}

func (w *flushingWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	n, err := w.stream.Write(p)
	if err == nil {
		w.stream.Flush()
	}
	return n, err
}
