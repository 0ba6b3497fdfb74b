// Package trace follows what a node's ranks are doing, and records it on request.
//
// A [Stream] is one rank's operations in one group. It is always kept, for metrics and for status. A [Recording] keeps
// the operations, chunks and reductions of some period, in bounded memory. Times count from the start of the [Tracker].
//
// Streams, and the methods of recordings, belong to the caller's one lock. Chunks and reductions may be reported from anywhere.
package trace

import (
	"iter"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/schedule"
)

// Operation is a schedule.Kind, or one of the two below.
type Operation uint8

// The operations that are not collectives.
const (
	Send Operation = iota + 64
	Recv
)

// Collective reports whether every rank takes part.
func (o Operation) Collective() bool { return o < Send }

func (o Operation) String() string {
	switch o {
	case Send:
		return "send"
	case Recv:
		return "recv"
	}
	return schedule.Kind(o).String()
}

// Op is an operation in a stream. It lives inside the engine's own record of that operation.
type Op struct {
	Record
	// ID is the client's name for it.
	ID uint64

	stream         *Stream
	older, younger *Op
}

// Stream is one rank's operations in one group.
type Stream struct {
	Track
	tracker        *Tracker
	oldest, newest *Op

	// Pending counts the operations that have not ended, and Queued those of them that have not started.
	Pending, Queued int

	// Laggard names a rank that has not called the collective with the given number, or returns -1.
	Laggard func(seq uint64) int

	submitted uint64
	last      Record // once it has ended
	expired   Op     // the last that timed out, until one succeeds
}

// Submit adds an operation, of which the caller has filled in what it knows.
func (s *Stream) Submit(op *Op) {
	s.submitted++
	s.Pending, s.Queued = s.Pending+1, s.Queued+1
	op.stream, op.Kind, op.Number, op.Submitted = s, KindOperation, s.submitted, s.tracker.Now()
	if op.older, s.newest = s.newest, op; op.older == nil {
		s.oldest = op
	} else {
		op.older.younger = op
	}
}

// Meet says that the other side has shown up: the peer, or the last rank to call a collective. It may be repeated.
func (op *Op) Meet(rank int) {
	if op.Flags&Met == 0 {
		op.Flags, op.Peer, op.Waited = op.Flags|Met, rank, op.stream.tracker.Now()-op.Submitted
	}
}

// Start says that the first byte moves. It may be repeated.
func (op *Op) Start() {
	if op.Flags&Started == 0 {
		op.Flags, op.Started = op.Flags|Started, op.stream.tracker.Now()
		op.stream.Queued--
	}
}

// End takes the operation out of its stream.
func (op *Op) End(code proto.Code) {
	s := op.stream
	if op.Flags&Started == 0 {
		s.Queued--
	}
	op.Code = code
	s.conclude(&op.Record, s.tracker.Now())
	s.Pending--
	if op.older == nil {
		s.oldest = op.younger
	} else {
		op.older.younger = op.younger
	}
	if op.younger == nil {
		s.newest = op.older
	} else {
		op.younger.older = op.older
	}
	if op.older, op.younger = nil, nil; op.Number == s.submitted {
		s.last = op.Record
	}
	switch code {
	case proto.TimedOut:
		s.expired = *op
	case proto.OK:
		s.expired.Ended = 0
	}
	s.tracker.ended(&op.Record)
	s.tracker.Add(s.Track, op.Record)
}

func (s *Stream) conclude(r *Record, now time.Duration) {
	if r.Ended = now; r.Flags&Started == 0 {
		r.Started = now
	}
	if r.Flags&Met != 0 {
		return
	}
	if r.Waited = now - r.Submitted; r.Operation.Collective() && s.Laggard != nil {
		r.Peer = s.Laggard(r.Seq)
	}
}

// All yields the operations that have not ended, oldest first.
func (s *Stream) All() iter.Seq[*Op] {
	return func(yield func(*Op) bool) {
		for op := s.oldest; op != nil && yield(op); op = op.younger {
		}
	}
}

// Last returns the operation that was submitted last, if there was one.
func (s *Stream) Last() (Record, bool) {
	if s.newest != nil && s.newest.Number == s.submitted {
		return s.newest.Record, true
	}
	return s.last, s.submitted > 0
}

// Expired returns the operation that timed out last, unless one has succeeded since.
func (s *Stream) Expired() (Op, bool) { return s.expired, s.expired.Ended != 0 }

// Age returns how long the oldest operation has been pending, or 0.
func (s *Stream) Age() time.Duration {
	if s.oldest == nil {
		return 0
	}
	return s.tracker.Now() - s.oldest.Submitted
}

// Close forgets a stream whose rank has left.
func (s *Stream) Close() { delete(s.tracker.streams, s) }
