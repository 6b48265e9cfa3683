package main

import (
	"errors"
	"io"
	"log"
	"os"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/grpclog"
)

func (f *flags) newLogger() (*zap.Logger, error) {
	level, err := zapcore.ParseLevel(f.logLevel)
	if err != nil {
		return nil, errors.New("--log-level takes debug, info, warn or error")
	}
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime = zapcore.RFC3339NanoTimeEncoder
	var encoder zapcore.Encoder
	switch strings.ToLower(f.logFormat) {
	case "json":
		encoder = zapcore.NewJSONEncoder(format)
	case "console":
		encoder = zapcore.NewConsoleEncoder(format)
	default:
		return nil, errors.New("--log-format takes json or console")
	}
	core := zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), level)
	// A thousand streams break together, and ten lines a second of each kind say enough.
	return zap.New(zapcore.NewSamplerWithOptions(core, time.Second, 10, 1000)), nil
}

// quietGRPC turns gRPC's own log off unless it is asked for. etcd's gateway writes each bad request
// there, with a piece of its body.
func quietGRPC() {
	if os.Getenv("GRPC_GO_LOG_SEVERITY_LEVEL") == "" {
		grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard))
	}
}

// httpLog gives the lines of net/http one message, so that they are sampled as one kind.
type httpLog struct{ logger *zap.Logger }

func newHTTPLog(logger *zap.Logger) *log.Logger { return log.New(httpLog{logger}, "", 0) }

func (l httpLog) Write(line []byte) (int, error) {
	l.logger.Warn("failed to serve HTTP", zap.String("error", strings.TrimSpace(string(line))))
	return len(line), nil
}
