package stripe

import (
	"errors"
	"fmt"
	"time"

	"p2pd/internal/fifo"
)

const (
	// MaxSegment is the most that one segment carries. Long messages are cut up
	// so that a slow link shows progress and is not mistaken for a dead one.
	MaxSegment = 64 << 10

	// MaxMessage has room for the largest description of a batch, with its framing.
	MaxMessage = 5 << 20

	// maxUnacknowledged bounds what is kept for a peer that has stopped answering.
	maxUnacknowledged = 64 << 20

	// segmentOverhead is charged per segment, so that empty ones count too.
	segmentOverhead = 64
)

// ErrBacklog means that the peer has left too much of the control stream unacknowledged.
var ErrBacklog = errors.New("more than 64 MiB of control messages are unacknowledged")

// Segment is the unit of the control stream.
type Segment struct {
	Seq  uint64 // from 1; 0 marks a bare acknowledgement
	Ack  uint64 // every segment up to this one has arrived
	More bool   // the message goes on in the next segment
	Data []byte
}

// IsHeartbeat reports whether the segment is an empty message.
func (s Segment) IsHeartbeat() bool { return s.Seq != 0 && len(s.Data) == 0 }

// Control makes one reliable, ordered stream of messages out of a series of
// links, each of which is ordered but may end at any point.
type Control struct {
	unacked  fifo.Queue[Segment]
	backlog  int
	written  int       // how many of unacked the current link has been given
	progress time.Time // when the oldest of unacked began to wait
	lastSeq  uint64

	received  uint64
	owed      int // what the segments that await our acknowledgement are charged
	owedSince time.Time
	partial   []byte
}

// Send queues a copy of msg. An empty message is acknowledged but not delivered, so it serves as a heartbeat.
func (c *Control) Send(now time.Time, msg []byte) error {
	if c.backlog+len(msg) > maxUnacknowledged {
		return ErrBacklog
	}
	if c.unacked.Len() == 0 {
		c.progress = now
	}
	for more := true; more; {
		n := min(len(msg), MaxSegment)
		more = n < len(msg)
		c.lastSeq++
		c.unacked.Push(Segment{Seq: c.lastSeq, More: more})
		// Acknowledged slots are not recycled for their buffers: a writer may still be reading one.
		c.unacked.At(c.unacked.Len() - 1).Data = append([]byte(nil), msg[:n]...)
		c.backlog += n + segmentOverhead
		msg = msg[n:]
	}
	return nil
}

// Next returns what the current link should write next. If it reports false, that is an acknowledgement which says nothing new.
func (c *Control) Next() (Segment, bool) {
	var segment Segment
	needed := c.Unwritten() || c.owed > 0
	if c.Unwritten() {
		segment = *c.unacked.At(c.written)
		c.written++
	}
	segment.Ack = c.received
	c.owed = 0
	return segment, needed
}

// Rewind starts on a new link: whatever is unacknowledged will be written again, and so will the last acknowledgement.
func (c *Control) Rewind() {
	c.written = 0
	if c.received > 0 {
		c.owed += segmentOverhead
	}
}

// Receive takes a segment from any link. It returns the message that this completes, if any, which may alias s.Data.
func (c *Control) Receive(now time.Time, s Segment) ([]byte, error) {
	if s.Ack > c.lastSeq || s.Seq > c.received+1 {
		return nil, fmt.Errorf("control segment %d acknowledging %d is ahead of the stream", s.Seq, s.Ack)
	}
	for c.unacked.Len() > 0 && c.unacked.At(0).Seq <= s.Ack {
		c.backlog -= len(c.unacked.Pop().Data) + segmentOverhead
		c.written, c.progress = max(0, c.written-1), now
	}
	if s.Seq != 0 {
		if c.owed == 0 {
			c.owedSince = now
		}
		c.owed += len(s.Data) + segmentOverhead
	}
	if s.Seq <= c.received {
		return nil, nil
	}
	if len(c.partial)+len(s.Data) > MaxMessage {
		return nil, fmt.Errorf("control message is longer than %d bytes", MaxMessage)
	}
	c.received++
	if !s.More && c.partial == nil {
		return s.Data, nil
	}
	msg := append(c.partial, s.Data...) //nolint:gocritic // ownership moves to msg
	c.partial = nil
	if s.More {
		c.partial, msg = msg, nil
	}
	return msg, nil
}

// Backlog returns what is charged against the limit on unacknowledged bytes.
func (c *Control) Backlog() int { return c.backlog }

// AckOwed returns since when the peer has been owed an acknowledgement, and for how much of its backlog. That is 0 if none is owed.
func (c *Control) AckOwed() (since time.Time, bytes int) { return c.owedSince, c.owed }

// Waiting reports whether anything is unacknowledged, and since when there has been no progress.
func (c *Control) Waiting() (since time.Time, waiting bool) { return c.progress, c.unacked.Len() > 0 }

// Unwritten reports whether the current link has yet to be given some message.
func (c *Control) Unwritten() bool { return c.written < c.unacked.Len() }

// LastSeq returns the number of the last segment that was queued.
func (c *Control) LastSeq() uint64 { return c.lastSeq }
