package watchstream_test

import (
	"encoding/json"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/watchstream/etcdwatch/watchstream"
)

func TestSlogCarriesLevels(t *testing.T) {
	for level, want := range map[zapcore.Level]string{
		zap.DebugLevel: "level=DEBUG ", zap.InfoLevel: "level=INFO ", zap.WarnLevel: "level=WARN ",
		zap.ErrorLevel: "level=ERROR ", zap.DPanicLevel: "level=ERROR ",
	} {
		var out strings.Builder
		var threshold slog.LevelVar
		logger := watchstream.Slog(slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: &threshold})))
		threshold.Set(slog.LevelError + 1)
		logger.Log(level, "hidden")
		require.Empty(t, out.String())
		threshold.Set(slog.LevelDebug)
		logger.Log(level, "shown")
		require.Contains(t, out.String(), want)
	}
}

func TestSlogCarriesFieldsNamesAndTheCaller(t *testing.T) {
	var out strings.Builder
	base := slog.New(slog.NewJSONHandler(&out, &slog.HandlerOptions{AddSource: true})).With("app", "a")
	parent := watchstream.Slog(base).Named("etcd").Named("client").With(zap.Int("n", 1), zap.Namespace("call"))
	parent.With(zap.Bool("of a sibling", true))
	parent.With(zap.ByteString("key", []byte("/k\n"))).Info("hello", zap.Duration("took", time.Second),
		zap.Error(errors.New("no")), zap.Error(nil), zap.Strings("to", []string{"x", "y"}), zap.Dict("peer", zap.Uint64("id", 7)))

	var got map[string]json.RawMessage
	require.NoError(t, json.Unmarshal([]byte(out.String()), &got))
	require.Contains(t, string(got["source"]), "TestSlogCarriesFieldsNamesAndTheCaller")
	require.Contains(t, out.String(), `"msg":"hello","app":"a","n":1,"logger":"etcd.client",`+
		`"call":{"key":"/k\n","took":1000000000,"error":"no","to":["x","y"],"peer":{"id":7}}}`)
}

func TestSlogReadsTheFieldsOfWithAtOnce(t *testing.T) {
	var out strings.Builder
	labels := map[string]string{"zone": "a"}
	logger := watchstream.Slog(slog.New(slog.NewJSONHandler(&out, nil))).With(zap.Any("labels", labels))
	labels["zone"] = "b" // which would race with any goroutine that logs
	logger.Info("hello")
	require.Contains(t, out.String(), `"labels":{"zone":"a"}`)
}

func TestSlogOfNilIsTheDefaultLogger(t *testing.T) {
	require.Equal(t, zap.InfoLevel, watchstream.Slog(nil).Level())
}
