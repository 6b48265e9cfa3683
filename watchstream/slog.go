package watchstream

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Slog returns a zap logger that writes to logger, or to [slog.Default] if logger is nil.
// Use it wherever this module or etcd's client asks for a *zap.Logger. As
// clientv3.Config.Logger it serves the client and its Watcher at once.
//
// Fields become attributes, and namespaces and objects become groups. A name given with
// Named becomes the attribute "logger". zap's levels above Error become [slog.LevelError].
func Slog(logger *slog.Logger) *zap.Logger {
	return zap.New(slogCore{handler: cmp.Or(logger, slog.Default()).Handler()}, zap.AddCaller())
}

// slogCore is a [zapcore.Core] that writes to a [slog.Handler].
type slogCore struct {
	handler slog.Handler
	// attrs are the fields given to With, from the first namespace on. They are not passed on to
	// the handler until Write, because the namespace would then enclose the logger's name as well.
	attrs []slog.Attr
}

// groupStart is the value of an attribute that stands for zap.Namespace: all attributes
// after it belong to its group.
type groupStart struct{}

func startsGroup(a slog.Attr) bool {
	_, ok := a.Value.Any().(groupStart)
	return ok
}

func (c slogCore) Enabled(level zapcore.Level) bool {
	return c.handler.Enabled(context.Background(), slogLevel(level))
}

// With lets the handler read fields now, as zap's own cores do, since the caller may go on to
// change what they point to.
func (c slogCore) With(fields []zapcore.Field) zapcore.Core {
	attrs := slices.Concat(c.attrs, fieldAttrs(fields))
	n := slices.IndexFunc(attrs, startsGroup)
	if n < 0 {
		n = len(attrs)
	}
	return slogCore{handler: c.handler.WithAttrs(attrs[:n:n]), attrs: attrs[n:]}
}

func (c slogCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c slogCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	record := slog.NewRecord(entry.Time, slogLevel(entry.Level), entry.Message, 0)
	if entry.Caller.Defined {
		record.PC = entry.Caller.PC + 1 // zap has the address of the call, and slog wants the return address
	}
	if entry.LoggerName != "" {
		record.AddAttrs(slog.String("logger", entry.LoggerName))
	}
	record.AddAttrs(nestGroups(slices.Concat(c.attrs, fieldAttrs(fields)))...)
	if entry.Stack != "" {
		record.AddAttrs(slog.String("stacktrace", entry.Stack))
	}
	return c.handler.Handle(context.Background(), record)
}

func (slogCore) Sync() error { return nil }

func slogLevel(level zapcore.Level) slog.Level {
	switch {
	case level <= zapcore.DebugLevel:
		return slog.LevelDebug
	case level == zapcore.InfoLevel:
		return slog.LevelInfo
	case level == zapcore.WarnLevel:
		return slog.LevelWarn
	}
	return slog.LevelError
}

func fieldAttrs(fields []zapcore.Field) []slog.Attr {
	var attrs []slog.Attr
	for _, f := range fields {
		switch f.Type {
		case zapcore.NamespaceType:
			attrs = append(attrs, slog.Any(f.Key, groupStart{}))
		case zapcore.ErrorType: // kept as an error, for handlers that look into it
			attrs = append(attrs, slog.Any(f.Key, f.Interface))
		default:
			object := zapcore.NewMapObjectEncoder()
			f.AddTo(object)
			attrs = append(attrs, objectAttrs(object.Fields)...)
		}
	}
	return attrs
}

func objectAttrs(object map[string]any) []slog.Attr {
	var attrs []slog.Attr
	for _, key := range slices.Sorted(maps.Keys(object)) {
		if inner, ok := object[key].(map[string]any); ok {
			attrs = append(attrs, slog.GroupAttrs(key, objectAttrs(inner)...))
		} else {
			attrs = append(attrs, slog.Any(key, object[key]))
		}
	}
	return attrs
}

func nestGroups(attrs []slog.Attr) []slog.Attr {
	for i, a := range attrs {
		if startsGroup(a) {
			return append(attrs[:i:i], slog.GroupAttrs(a.Key, nestGroups(attrs[i+1:])...))
		}
	}
	return attrs
}
