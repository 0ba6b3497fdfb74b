// Package quiet logs what strangers can cause, at a bounded rate.
package quiet

import (
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// A burst shows the start of any trouble, and the steady rate shows that it goes on.
const (
	burst    = 10
	interval = 10 * time.Second
)

// Logger drops warnings past its rate, and says how many with the next one that it writes.
type Logger struct {
	log     *slog.Logger
	limiter *rate.Limiter
	dropped atomic.Int64
}

// New wraps log.
func New(log *slog.Logger) *Logger {
	return &Logger{log: log, limiter: rate.NewLimiter(rate.Every(interval), burst)}
}

// Warn is slog's Warn, within the rate.
func (l *Logger) Warn(msg string, args ...any) {
	if !l.limiter.Allow() {
		l.dropped.Add(1)
		return
	}
	if dropped := l.dropped.Swap(0); dropped > 0 {
		args = append(args, "warnings_dropped", dropped)
	}
	l.log.Warn(msg, args...)
}
