// Package descriptors lets a process that has run out of file descriptors say so.
//
// Without a descriptor it cannot even accept a connection on which to explain, and looks frozen. So it holds a few in
// reserve, and lets go of them when no other is left. Until it has got them back it must take on nothing that lasts.
package descriptors

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"p2pd/internal/quiet"
)

const (
	// reserved is enough for a few refusals and probes at once.
	reserved = 16
	// headroom must be free as well to end a shortage, or the next client would begin another.
	headroom = 4
	// retryPause keeps tries to end a shortage rare, since each takes all that is free for a moment.
	retryPause = 100 * time.Millisecond
)

// ErrExhausted is the kind of every error of [Reserve.Check].
var ErrExhausted = errors.New("out of file descriptors")

// Remedy is what an operator can do about it.
const Remedy = "end some of its clients, or raise its limit on open files (LimitNOFILE, ulimit -Hn)"

// Reported tells whether another process's words are those of a shortage.
func Reported(text string) bool { return strings.Contains(text, ErrExhausted.Error()) }

// Reserve is safe for concurrent use.
type Reserve struct {
	log *quiet.Logger

	mu       sync.Mutex
	held     []int
	shortage error
	lastTry  time.Time
	closed   bool
}

// Hold sets the reserve aside. It fails if the process has too few descriptors even for that.
func Hold(log *slog.Logger) (*Reserve, error) {
	held, err := take(reserved)
	if err != nil {
		return nil, explain(err)
	}
	return &Reserve{log: quiet.New(log), held: held}, nil
}

// Check returns an error during a shortage. It is also what begins and ends one, so it must be called regularly.
func (r *Reserve) Check() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.closed:
	case r.shortage == nil:
		r.beginShortageIfFull()
	case time.Since(r.lastTry) > retryPause:
		r.endShortageIfRoom()
	}
	return r.shortage
}

func (r *Reserve) beginShortageIfFull() {
	trial, err := take(1)
	release(trial)
	if err == nil {
		return
	}
	release(r.held)
	r.held, r.shortage = nil, explain(err)
	r.log.Warn("turning away new clients and links", "cause", r.shortage)
}

func (r *Reserve) endShortageIfRoom() {
	r.lastTry = time.Now()
	taken, err := take(reserved + headroom)
	if err != nil {
		return
	}
	release(taken[reserved:])
	r.held, r.shortage = taken[:reserved], nil
	r.log.Warn("has file descriptors again, and takes new clients and links")
}

// Close lets go of the reserve for good.
func (r *Reserve) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	release(r.held)
	r.held, r.closed = nil, true
}

// take opens all or none. An eventfd needs no file system.
func take(count int) ([]int, error) {
	var fds []int
	for range count {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if err != nil {
			release(fds)
			return nil, err
		}
		fds = append(fds, fd)
	}
	return fds, nil
}

func release(fds []int) {
	for _, fd := range fds {
		unix.Close(fd)
	}
}

func explain(err error) error {
	if !errors.Is(err, unix.EMFILE) {
		return fmt.Errorf("%w, for want of the host's resources (see fs.file-max): %w", ErrExhausted, err)
	}
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // it fails only for an unknown resource
	return fmt.Errorf("%w, with a limit of %d: %s", ErrExhausted, limit.Cur, Remedy)
}
