package link

import (
	"io"
	"slices"
	"time"

	"p2pd/internal/stripe"
)

// controlBatch is how many bytes of queued segments share one write.
const controlBatch = 32 << 10

// send queues a message, or a heartbeat if it is empty. It needs Endpoint.mu.
func (b *bundle) send(now time.Time, msg []byte) {
	if b.doomed != nil {
		return // later messages must not overtake the one that was dropped
	}
	b.doomed = b.control.Send(now, msg)
	if b.controlLink != nil {
		b.controlLink.Wake()
	} else if !b.dialingControl {
		b.poke()
	}
}

func (l *link) writeControl() error {
	b, e := l.bundle, l.bundle.endpoint
	var batch []byte
	for {
		batch = batch[:0]
		e.mu.Lock()
		for !l.ended && len(batch) < controlBatch {
			segment, ok := b.control.Next()
			if !ok {
				break
			}
			batch = append(appendSegmentHeader(batch, segment), segment.Data...)
		}
		l.sent.bytes += int64(len(batch))
		ended := l.ended
		e.mu.Unlock()
		if ended {
			return nil
		}
		if len(batch) == 0 {
			<-l.wake
			continue
		}
		if _, err := l.conn.Write(batch); err != nil {
			return err
		}
		if err := l.conn.Flush(); err != nil {
			return err
		}
	}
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
