package gateway

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// limitBodies bounds the JSON of each message, and ends a call whose JSON is bad. Left alone, the
// generated handlers read without limit, and those of streams go silent at a bad message.
func limitBodies(next http.Handler, maxRequestBytes int) http.Handler {
	// Base64 adds a third, and field names add more. The exact limit is the gRPC server's.
	limit := 2*int64(maxRequestBytes) + 64<<10
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, fail := context.WithCancelCause(r.Context())
		defer fail(nil)
		b := &body{ReadCloser: r.Body, limit: limit, left: limit, fail: fail}
		if r.ProtoMajor == 1 && (r.URL.Path == "/v3/watch" || r.URL.Path == "/v3/lease/keepalive") {
			if err := b.outlastResponse(w, r.ContentLength); err != nil {
				refuse(w, status.Newf(codes.InvalidArgument, "cannot read the request: %v", err))
				return
			}
		}
		r = r.WithContext(ctx)
		r.Body = b
		next.ServeHTTP(w, r)
	})
}

// body is a request's body, which has one message, or many for a stream.
type body struct {
	io.ReadCloser
	// left is how much of limit the message that is being read may still take.
	limit, left int64
	fail        context.CancelCauseFunc
}

// outlastResponse lets a stream's messages be read after its first response, at which HTTP/1 would
// drop them.
func (b *body) outlastResponse(w http.ResponseWriter, length int64) error {
	if length < 0 || length > b.limit {
		// The stream may end in the middle of the body, where no other request can follow.
		w.Header().Set("Connection", "close")
		return http.NewResponseController(w).EnableFullDuplex()
	}
	whole, err := io.ReadAll(b.ReadCloser)
	b.ReadCloser = io.NopCloser(bytes.NewReader(whole))
	return err
}

func (b *body) Read(p []byte) (int, error) {
	if b.left == 0 {
		err := badBody{status.Newf(codes.ResourceExhausted, "the request is larger than the proxy's limit of %d bytes of JSON", b.limit)}
		b.fail(err)
		return 0, err
	}
	n, err := b.ReadCloser.Read(p[:min(int64(len(p)), b.left)])
	b.left -= int64(n)
	return n, err
}

// badBody is the cause with which a body ends its call.
type badBody struct{ status *status.Status }

func (e badBody) Error() string { return e.status.Message() }

// reason returns what to tell the client of a call that ended with err.
func reason(ctx context.Context, err error) *status.Status {
	if bad, ok := errors.AsType[badBody](context.Cause(ctx)); ok {
		return bad.status
	}
	return status.Convert(err)
}

// marshaler tells a body where its messages end, and when one is malformed.
type marshaler struct{ *runtime.JSONPb }

func (m marshaler) NewDecoder(r io.Reader) runtime.Decoder {
	decoder := m.JSONPb.NewDecoder(r)
	b, ok := r.(*body)
	if !ok {
		return decoder
	}
	return runtime.DecoderFunc(func(message any) error {
		b.left = b.limit
		err := decoder.Decode(message)
		if err != nil && !errors.Is(err, io.EOF) {
			b.fail(badBody{status.Newf(codes.InvalidArgument, "malformed request: %v", err)})
		}
		return err
	})
}
