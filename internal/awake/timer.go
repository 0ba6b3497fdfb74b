package awake

import (
	"context"
	"sync"
	"time"
)

// Timer is time.Timer on this clock.
type Timer struct {
	f func()

	mu      sync.Mutex
	real    *time.Timer
	due     time.Time
	pending bool
}

// AfterFunc calls f, in a goroutine of its own, once this process has run for d.
func AfterFunc(d time.Duration, f func()) *Timer {
	t := &Timer{f: f, due: Now().Add(d), pending: true}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.real = time.AfterFunc(d, t.fire)
	return t
}

// After returns a channel that is closed once this process has run for d, and a function that frees its timer.
func After(d time.Duration) (elapsed <-chan struct{}, stop func()) {
	done := make(chan struct{})
	return done, AfterFunc(d, func() { close(done) }).Stop
}

// WithTimeout returns a context that ends once this process has run for d.
// It then has context.DeadlineExceeded as its Cause, but not as its Err.
func WithTimeout(parent context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	timer := AfterFunc(d, func() { cancel(context.DeadlineExceeded) })
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}

// Stop prevents the call, unless it has begun.
func (t *Timer) Stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pending = false
	t.real.Stop()
}

// Reset starts the wait again, whether or not it has ended.
func (t *Timer) Reset(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.due, t.pending = Now().Add(d), true
	t.real.Reset(d)
}

func (t *Timer) fire() {
	if t.expire() {
		t.f()
	}
}

// expire reports whether the wait is over. If a pause has made the real timer early, it sets that for the rest.
func (t *Timer) expire() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.pending {
		return false
	}
	if left := t.due.Sub(Now()); left > 0 {
		t.real.Reset(left)
		return false
	}
	t.pending = false
	return true
}
