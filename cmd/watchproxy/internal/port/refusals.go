package port

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"
)

// A client that is refused tries again at once, and there may be thousands.
const (
	refusalBurst    = 5
	refusalInterval = time.Second
)

// refusalLog logs at a bounded rate. Each line counts those that were left out before it.
type refusalLog struct {
	logger  *zap.Logger
	limiter *rate.Limiter
	omitted atomic.Int64
}

func newRefusalLog(logger *zap.Logger) *refusalLog {
	return &refusalLog{logger: logger, limiter: rate.NewLimiter(rate.Every(refusalInterval), refusalBurst)}
}

func (r *refusalLog) log(message string, client net.Addr, reason error) {
	allowed := r.limiter.Allow()
	if !allowed {
		r.omitted.Add(1)
		return
	}
	r.logger.Warn(message, zap.Stringer("remote-addr", client), zap.Error(reason), zap.Int64("omitted", r.omitted.Swap(0)))
}

// isProbe reports whether the client hung up by itself, as a load balancer's check does.
func isProbe(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)
}
