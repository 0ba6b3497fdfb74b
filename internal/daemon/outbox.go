package daemon

import (
	"errors"
	"net"
	"sync"
	"time"

	"p2pd/internal/fdio"
)

const (
	// maxUnread bounds what is kept for a client that does not read.
	maxUnread = 32 << 20
	// keptCapacity is how much of the buffer survives a burst.
	keptCapacity = 128 << 10
)

var errNeverReads = errors.New("the client has left 32 MiB of replies unread")

// outbox queues frames for one client. Whoever queued them writes them, unless the client
// has fallen behind; then a goroutine does, so that nobody else ever waits for a client.
type outbox struct {
	conn   *fdio.Conn
	broken func(error)
	listed bool // in Daemon.unsent; guarded by Daemon.mu

	mu       sync.Mutex
	queued   []byte
	behind   bool
	failed   bool
	catching sync.WaitGroup
}

func queue[F interface{ Append([]byte) []byte }](s *session, frame F) {
	o := &s.outbox
	o.mu.Lock()
	if len(o.queued) > maxUnread {
		o.fail(errNeverReads)
	}
	if !o.failed && !s.daemon.silent {
		o.queued = frame.Append(o.queued)
	}
	o.mu.Unlock()
	if !o.listed {
		o.listed = true
		s.daemon.unsent = append(s.daemon.unsent, o)
	}
}

func (o *outbox) deep() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.queued) > maxUnread/8
}

func (o *outbox) flush() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.behind || len(o.queued) == 0 {
		return
	}
	n, err := o.conn.TryWrite(o.queued)
	switch {
	case err != nil:
		o.fail(nil)
	case n < len(o.queued):
		o.queued, o.behind = o.queued[n:], true
		o.catching.Go(o.catchUp)
	case cap(o.queued) > keptCapacity:
		o.queued = nil
	default:
		o.queued = o.queued[:0]
	}
}

func (o *outbox) catchUp() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.queued) > 0 {
		batch := o.queued
		o.queued = nil
		o.mu.Unlock()
		_, err := o.conn.Write(batch)
		o.mu.Lock()
		if err != nil {
			o.fail(nil)
		}
	}
	o.behind = false
}

// fail drops all further frames. A client that has closed is no cause to stop reading: its last frames still count.
func (o *outbox) fail(cause error) {
	if !o.failed && cause != nil {
		o.broken(cause)
	}
	o.failed, o.queued = true, nil
}

// close gives the client a moment to take what is queued. Nothing is written afterwards.
func (o *outbox) close(socket net.Conn) {
	_ = socket.SetWriteDeadline(time.Now().Add(partingTimeout)) // it fails only if the socket is closed, which ends a write too
	o.flush()
	o.mu.Lock()
	if !o.behind {
		o.fail(nil)
	}
	o.mu.Unlock()
	o.catching.Wait()
}
