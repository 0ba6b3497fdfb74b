package link

import (
	"io"
	"slices"
	"time"

	"p2pd/internal/stripe"
)

// controlBatch is how many bytes of queued segments share one write.
const controlBatch = 32 << 10

// send queues a message, or a heartbeat if it is empty, for the next Flush or tick. It needs Endpoint.mu.
func (b *bundle) send(now time.Time, msg []byte) {
	if b.doomed != nil {
		return // later messages must not overtake the one that was dropped
	}
	b.doomed = b.control.Send(now, msg)
	if b.controlLink == nil && !b.dialingControl {
		b.poke()
	}
}

// Flush starts the messages that are queued for the peer on their way. It never waits. It writes what the socket
// will take at once from the calling goroutine, because waking another costs more than a small message does.
func (e *Endpoint) Flush(peer string) {
	var l *link
	e.ifOpen(peer, func(b *bundle) {
		if b.control.Unwritten() {
			l = b.controlLink
		}
	})
	if l != nil && !l.tryWriteControl() {
		l.Wake()
	}
}

// tryWriteControl reports whether it left nothing for writeControl to do. That is also where errors are met.
func (l *link) tryWriteControl() bool {
	secure, ok := l.conn.(*tlsConn)
	if !ok || !l.writing.TryLock() {
		return false
	}
	defer l.writing.Unlock()
	if !secure.tryFlush() {
		return false
	}
	more, err := l.writeSegments()
	return err == nil && secure.tryFlush() && !more
}

func (l *link) writeControl() error {
	for range l.wake {
		for more := true; more; {
			l.writing.Lock()
			var err error
			if more, err = l.writeSegments(); err == nil {
				err = l.conn.Flush()
			}
			l.writing.Unlock()
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// writeSegments hands one batch to the conn, and reports whether there may be more. It needs l.writing.
func (l *link) writeSegments() (more bool, err error) {
	b, e := l.bundle, l.bundle.endpoint
	e.mu.Lock()
	if l.ended {
		e.mu.Unlock()
		return false, io.EOF
	}
	l.batch = l.batch[:0]
	for len(l.batch) < controlBatch {
		segment, ok := b.control.Next()
		if !ok {
			break
		}
		l.batch = append(appendSegmentHeader(l.batch, segment), segment.Data...)
	}
	l.sent.bytes += int64(len(l.batch))
	e.mu.Unlock()
	_, err = l.conn.Write(l.batch)
	return len(l.batch) >= controlBatch, err
}

func (l *link) readControl() error {
	b := l.bundle
	header := make([]byte, segmentHeaderSize)
	var data, msg []byte
	for {
		if _, err := io.ReadFull(l.conn, header); err != nil {
			return err
		}
		segment, length, err := parseSegmentHeader(header)
		if err != nil {
			return err
		}
		data = slices.Grow(data[:0], length)[:length]
		if _, err := io.ReadFull(l.conn, data); err != nil {
			return err
		}
		segment.Data = data
		err = l.report(func(now time.Time) (err error) {
			msg, err = l.receiveSegment(now, segment)
			return err
		}, func(h Handler) {
			if len(msg) > 0 {
				h.Message(b.peer.name, msg)
			}
		})
		if err != nil {
			return err
		}
	}
}

func (l *link) receiveSegment(now time.Time, segment stripe.Segment) ([]byte, error) {
	b := l.bundle
	l.received.bytes += int64(segmentHeaderSize + len(segment.Data))
	b.used = now
	switch {
	case len(segment.Data) > 0:
		b.touch(now) // the next tick acknowledges it, unless a reply does first
	case segment.Seq != 0:
		l.Wake() // a heartbeat is answered at once, so that an idle bundle need not tick fast
	}
	return b.control.Receive(now, segment)
}
