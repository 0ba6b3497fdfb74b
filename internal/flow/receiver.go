package flow

// How a payload arrives:
//
//	Accept    the flow is taken up; chunks that come now wait in spare buffers
//	Start     the client has said where the bytes go, and the sender is told
//	place     a chunk that is arriving gets a slot, as do any before it
//	Landed    it is whole; the client is asked to drain it, unless it is in the tensor already
//	Copied    its slot is free, and the sender gets more credit
//	Finish    the client has every byte, or never will
//
// A slot is taken only when its chunk comes. So a sender that stalls holds next to no staging, the few slots in use stay in
// cache, and the window may be larger than staging.

import (
	"p2pd/chunk"
	"p2pd/internal/fifo"
	"p2pd/internal/region"
)

// ReceivePipe paces the payloads that come to one rank from another.
type ReceivePipe struct {
	share

	unplaced   fifo.Queue[*Receiver] // have chunks that wait for a slot
	uncredited []*Receiver           // have placed chunks for which no credit has gone

	uncreditedBytes int64
	undrainedBytes  int64
}

// NewReceivePipe returns a pipe with no payloads.
func (s *Staging) NewReceivePipe() *ReceivePipe {
	p := &ReceivePipe{}
	p.share = s.newShare(p.pump)
	return p
}

// ReceiveEvents is told of a payload's progress, under its owner's lock.
type ReceiveEvents interface {
	// Arrived says that every byte is in the client's memory, or that the client has been asked to copy it there.
	Arrived()
	// Withdrawn says that the sender has given up, and waits for Finish.
	Withdrawn(Outcome)
}

// Receiver is the receiving end of one payload's flow. Accept opens it, once.
type Receiver struct {
	in      In
	pipe    *ReceivePipe
	events  ReceiveEvents
	payload Payload
	copies  Copies[int64]

	unpaced bool // the sender has said that every chunk comes ahead of its credit
	started bool
	queued  bool // in the pipe's unplaced queue
	listed  int  // its position in the pipe's uncredited list, while it is there

	slots      map[int64]Slot
	arrived    int64 // bytes
	uncredited int64 // its part of the pipe's count
	undrained  int64 // likewise
}

// Accept takes up the flow that a message offers.
func (r *Receiver) Accept(p *ReceivePipe, events ReceiveEvents, plan chunk.Plan, m Message) {
	r.pipe, r.events, r.payload.Plan = p, events, plan
	r.unpaced = plan.Count > 0 && m.advance >= plan.Count
	r.in.Accept(p.staging.owner, (*receiverSink)(r), m)
}

// Start says where the bytes go. If that is behind staging, the client is asked to copy them for the given operation.
func (r *Receiver) Start(buffer region.Buffer, client Client, op uint64) {
	buffer.Hold()
	r.started, r.payload.Buffer = true, buffer
	r.copies.Client, r.copies.Op = client, op
	r.enqueue()
	r.pipe.pump()

	// Even credit for no chunk tells the sender that it has been accepted.
	if r.in.credited > 0 {
		return
	}
	if r.unpaced {
		r.in.queueCredit() // it rides with the outcome, which spares both daemons a packet and one a wake-up
	} else {
		r.in.sendCredit()
	}
	r.forgetUncredited()
}

// Started reports whether Start has been called.
func (r *Receiver) Started() bool { return r.started }

// Arrived returns the number of bytes that have.
func (r *Receiver) Arrived() int64 { return r.arrived }

// Starved reports whether chunks wait because other pipes hold all of the client's staging.
func (r *Receiver) Starved() bool { return r.queued && r.pipe.held == 0 }

func (r *Receiver) hasUnplaced() bool {
	return r.in.open && r.in.expected < min(r.in.demanded, r.payload.Count)
}

func (r *Receiver) enqueue() {
	if r.started && !r.queued && r.hasUnplaced() {
		r.queued = true
		r.pipe.unplaced.Push(r)
	}
}

// pump finds slots for the chunks that wait for one, and sends the credit that is due.
func (p *ReceivePipe) pump() {
	for p.unplaced.Len() > 0 {
		r := *p.unplaced.At(0)
		if !r.hasUnplaced() {
			p.unplaced.Pop().queued = false
			continue
		}
		if !r.place() {
			break
		}
	}
	if p.uncreditedBytes >= p.limits.CreditBatch && p.undrainedBytes <= p.limits.MaxUndrained {
		p.credit()
	}
}

// place gives the next chunk its memory. It reports false if staging has no slot.
func (r *Receiver) place() bool {
	p, index := r.pipe, r.in.expected
	offset, length := r.payload.Chunk(index)
	slot, found := p.slotFor(r.payload.Buffer, offset, length)
	if !found {
		return false
	}
	if slot.Staged() {
		if r.slots == nil {
			r.slots = map[int64]Slot{}
		}
		r.slots[index] = slot
	}
	landed := r.in.Expect(slot.Memory)

	if r.uncredited == 0 {
		r.listed = len(p.uncredited)
		p.uncredited = append(p.uncredited, r)
	}
	r.uncredited += length
	p.uncreditedBytes += length
	if r.in.SenderWaits() {
		r.credit()
	}
	if landed {
		r.landed(index)
	}
	return true
}

func (p *ReceivePipe) credit() {
	for len(p.uncredited) > 0 {
		p.uncredited[len(p.uncredited)-1].credit()
	}
}

func (r *Receiver) credit() {
	r.in.Credit()
	r.forgetUncredited()
}

func (r *Receiver) forgetUncredited() {
	if r.uncredited == 0 {
		return
	}
	p := r.pipe
	p.uncreditedBytes -= r.uncredited
	r.uncredited = 0

	// The last takes its place in the list.
	last := len(p.uncredited) - 1
	moved := p.uncredited[last]
	p.uncredited[r.listed], moved.listed = moved, r.listed
	p.uncredited[last] = nil
	p.uncredited = p.uncredited[:last]
}

func (r *Receiver) landed(index int64) {
	_, length := r.payload.Chunk(index)
	if r.payload.Staged {
		r.undrained += length
		r.pipe.undrainedBytes += length
		r.drainSoon(index, length)
	}
	r.arrived += length
	if r.arrived == r.payload.Size {
		r.release()
		r.events.Arrived()
	}
}

// Copied says that the client has drained the slots through a ticket.
func (r *Receiver) Copied(ticket int64) {
	for index := range r.copies.Done(ticket) {
		slot := r.slots[index]
		delete(r.slots, index)
		r.undrained -= slot.size
		r.pipe.undrainedBytes -= slot.size
		r.pipe.free(slot)
	}
	r.pipe.resume()
}

// release lets the client unmap the region that the payload is in.
func (r *Receiver) release() {
	r.payload.Release()
	r.payload.Buffer = region.Buffer{Staged: r.payload.Staged}
}

// Finish lets go of all memory, and tells the sender the outcome.
func (r *Receiver) Finish(outcome Outcome) {
	r.in.Finish(outcome)
	r.Close()
}

// Close lets go of all memory, and tells nobody. It may be repeated.
func (r *Receiver) Close() {
	r.in.Close()
	if !r.started {
		return
	}
	r.release()
	r.forgetUncredited()
	r.copies.Forget()
	for _, slot := range r.slots {
		r.pipe.free(slot)
	}
	r.pipe.undrainedBytes -= r.undrained
	r.slots, r.undrained = nil, 0
	r.pipe.resume()
}

// receiverSink is a Receiver as the Sink of its flow.
type receiverSink Receiver

func (sink *receiverSink) Landed(index int64) { (*Receiver)(sink).landed(index) }

func (sink *receiverSink) Demanded() {
	r := (*Receiver)(sink)
	r.enqueue()
	r.pipe.pump()
}

func (sink *receiverSink) Withdrawn(why Outcome) { sink.events.Withdrawn(why) }
