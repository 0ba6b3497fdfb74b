package flow

import (
	"iter"

	"p2pd/internal/fifo"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/stripe"
)

// Slot is memory for one chunk: a part of a client's staging or work area, or memory that needs no staging.
type Slot struct {
	Memory []byte

	backing  stripe.Backing
	pool     *region.Pool
	at, size int64
}

// TakeSlot takes size bytes of a pool at a multiple of align, of which the chunk uses the first length.
func TakeSlot(pool *region.Pool, size, align, length int64) (Slot, bool) {
	at, found := pool.Take(size, align)
	if !found {
		return Slot{}, false
	}
	backing := stripe.Backing{File: pool.File, Offset: pool.FileOffset + at}
	return Slot{Memory: pool.Memory[at:][:length], backing: backing, pool: pool, at: at, size: size}, true
}

// Offset returns where the slot is in its pool.
func (s Slot) Offset() int64 { return s.at }

// Staged reports whether the slot is part of a pool.
func (s Slot) Staged() bool { return s.pool != nil }

// Free gives the slot back to its pool, if it has one.
func (s Slot) Free() {
	if s.pool != nil {
		s.pool.Give(s.at, s.size)
	}
}

// Chunk returns the slot's bytes for Put. Those in a pool or a bounce buffer may be sent from its file, with no copy.
func (s Slot) Chunk() stripe.Chunk { return stripe.Chunk{Data: s.Memory, Backing: s.backing} }

// Client copies between its tensors and the slots of its pools.
type Client interface {
	// Stage queues a request for one copy, and returns the writer that has it.
	Stage(op uint64, ticket int64, request proto.Copy) Writer
}

// Direction is which way a client copies.
type Direction bool

// A client fills a slot from a tensor, or drains it into one.
const (
	Fill  Direction = false
	Drain Direction = true
)

// Copies is the copies that a client owes for one operation, each with what waits for it.
type Copies[T any] struct {
	Client Client
	Op     uint64

	last int64         // the newest ticket
	owed fifo.Queue[T] // for the tickets that end with that one
}

// Ask has the client copy between a slot and an offset in the operation's tensor.
func (c *Copies[T]) Ask(owner *Owner, way Direction, slot Slot, offset int64, waiter T) {
	c.last++
	c.owed.Push(waiter)
	request := proto.Copy{Offset: offset, Length: int64(len(slot.Memory)), Slot: slot.at, Drain: bool(way)}
	owner.FlushLater(c.Client.Stage(c.Op, c.last, request))
}

// Done takes the client's answer, and yields what waits for each copy through the ticket, oldest first.
// A copy that is asked for meanwhile stays owed, whatever ticket the client has named.
func (c *Copies[T]) Done(ticket int64) iter.Seq[T] {
	through := min(ticket, c.last)
	return func(yield func(T) bool) {
		for c.owed.Len() > 0 && c.oldest() <= through {
			if !yield(c.owed.Pop()) {
				return
			}
		}
	}
}

func (c *Copies[T]) oldest() int64 { return c.last - int64(c.owed.Len()) + 1 }

// Owed returns the number of copies that have not been answered.
func (c *Copies[T]) Owed() int { return c.owed.Len() }

// Forget stops waiting for all copies. Their slots may be used again, because a client copies in the order in which it is asked.
func (c *Copies[T]) Forget() { c.owed = fifo.Queue[T]{} }

// Staging is one direction of a client's staging, which the pipes of that client share.
type Staging struct {
	owner *Owner
	// Pool is nil until the client has mapped it.
	Pool *region.Pool

	starved []*share // in the order in which they found no slot
	drains  drains
}

// NewStaging returns staging with no pool yet.
func NewStaging(owner *Owner) *Staging { return &Staging{owner: owner} }

// share is one pipe's part of a client's staging.
type share struct {
	staging *Staging
	limits  *Limits
	held    int64
	starved bool
	// retry has the pipe begin what there is room for.
	retry func()
}

func (s *Staging) newShare(retry func()) share {
	return share{staging: s, limits: &s.owner.layer.limits, retry: retry}
}

// slotFor returns the memory for a range of a payload: the buffer's own, or a slot of staging if there is one to be had.
func (s *share) slotFor(buffer region.Buffer, offset, length int64) (Slot, bool) {
	if buffer.Staged {
		return s.take(length)
	}
	slot := Slot{Memory: buffer.Memory[offset:][:length]}
	if buffer.File != nil {
		slot.backing = stripe.Backing{File: buffer.File, Offset: buffer.FileOffset + offset}
	}
	return slot, true
}

// take gives a pipe one slot whenever there is one. It gives more only out of what is free beyond a quarter of the pool, and
// at most two thirds of that. So a pipe whose peer has stalled keeps its own share, and the next pipe still gets one.
func (s *share) take(length int64) (Slot, bool) {
	pool := s.staging.Pool
	unreserved := pool.Free() - int64(len(pool.Memory))/4
	if s.held == 0 || s.held <= 2*unreserved {
		if slot, found := TakeSlot(pool, length, 1, length); found {
			s.held += weight(length)
			return slot, true
		}
	}
	if !s.starved {
		s.starved = true
		s.staging.starved = append(s.staging.starved, s)
	}
	s.staging.askForDrains()
	return Slot{}, false
}

func (s *share) free(slot Slot) {
	if slot.Staged() {
		slot.Free()
		s.held -= weight(slot.size)
	}
}

// resume follows anything that may have made room. Pipes that were waiting go first.
func (s *share) resume() {
	s.staging.retryStarved()
	s.retry()
}

// retryStarved lets the pipes that have found no slot try again, longest waiting first.
func (s *Staging) retryStarved() {
	starved := s.starved
	s.starved = nil
	for _, pipe := range starved {
		pipe.starved = false
		pipe.retry()
	}
}

func weight(length int64) int64 { return max(length, minWeight) }
