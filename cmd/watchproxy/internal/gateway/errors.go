package gateway

import (
	"encoding/json"
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// etcd 3.6 dropped some fields of its errors. The proxy may stand in for an older cluster, whose
// clients need them to tell when to log in or that a lease is gone, so it sends both sets.

// refusal is the answer to a call that failed.
type refusal struct {
	Error   string     `json:"error"`
	Code    codes.Code `json:"code"`
	Message string     `json:"message"`
}

func newRefusal(why *status.Status) refusal {
	return refusal{Error: why.Message(), Code: why.Code(), Message: why.Message()}
}

func refuse(w http.ResponseWriter, why *status.Status) {
	writeJSON(w, runtime.HTTPStatusFromCode(why.Code()), newRefusal(why))
}

// streamError is in the last message of a stream that failed.
type streamError struct {
	Code     codes.Code `json:"code"`
	GRPCCode codes.Code `json:"grpc_code"`
	HTTPCode int        `json:"http_code"`
	Message  string     `json:"message"`
}

func newStreamError(why *status.Status) streamError {
	return streamError{Code: why.Code(), GRPCCode: why.Code(), HTTPCode: runtime.HTTPStatusFromCode(why.Code()), Message: why.Message()}
}

// Marshal leaves all but errors to the embedded marshaler.
func (m marshaler) Marshal(message any) ([]byte, error) {
	switch message := message.(type) {
	case *statuspb.Status:
		return json.Marshal(newRefusal(status.FromProto(message)))
	case map[string]proto.Message:
		if why, ok := message["error"].(*statuspb.Status); ok {
			return json.Marshal(map[string]streamError{"error": newStreamError(status.FromProto(why))})
		}
	}
	return m.JSONPb.Marshal(message)
}
