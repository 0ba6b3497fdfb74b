package flow

// How a payload leaves:
//
//	Offer     the flow opens, and the sender joins its pipe's queue
//	begin     a chunk gets a slot, as the window allows, and the client is asked to fill it
//	Copied    the chunk goes to the links, ahead of its credit
//	Sent      it has crossed, and its slot is free
//	Refused   or it found no room: its slot is freed, and it begins again when it has credit
//	Finished  the receiver has every byte, or never will

import (
	"slices"

	"p2pd/chunk"
	"p2pd/internal/fifo"
	"p2pd/internal/region"
	"p2pd/internal/shm"
)

// SendPipe paces the payloads that go from one rank to another.
type SendPipe struct {
	share
	node  string
	group uint64

	repeats  fifo.Queue[repeat]
	accepted fifo.Queue[*Sender] // they take turns, chunk by chunk
	early    fifo.Queue[*Sender] // not yet accepted; they go in order
	pruneAt  int                 // the length of early at which it is next pruned

	window   int64
	underWay int64 // has begun and has not crossed
	// These have begun and have no credit, for senders that have been accepted and for those that have not.
	aheadBytes, earlyBytes int64
}

// repeat is a chunk that was refused, and now has credit.
type repeat struct {
	sender *Sender
	index  int64
}

// NewSendPipe returns a pipe to a node. The links give each group an equal part of their time.
func (s *Staging) NewSendPipe(node string, group uint64) *SendPipe {
	p := &SendPipe{node: node, group: group}
	p.share = s.newShare(p.pump)
	p.window = p.limits.MinWindow
	return p
}

// SendEvents is told of a payload's progress, under its owner's lock.
type SendEvents interface {
	// Accepted says that the receiver has memory for the payload.
	Accepted()
	// Finished gives the receiver's outcome. The sender has been closed.
	Finished(Outcome)
}

// Payload is a run of bytes, and the chunks in which it crosses.
type Payload struct {
	region.Buffer
	chunk.Plan
}

// offsetOf returns where a chunk starts, or the size for any index past the last.
func (p Payload) offsetOf(index int64) int64 {
	if index >= p.Count {
		return p.Size
	}
	offset, _ := p.Chunk(index)
	return offset
}

// Sender is the sending end of one payload's flow.
type Sender struct {
	out     Out
	pipe    *SendPipe
	events  SendEvents
	payload Payload
	copies  *Copies[int64]

	accepted, stopped bool

	begun   int64   // chunks, from the first
	again   []int64 // refused chunks that wait for credit, in order
	chunks  map[int64]outgoing
	ahead   int64 // its part of the pipe's aheadBytes or earlyBytes
	crossed int64 // bytes
}

// outgoing is a chunk that has begun and has not crossed.
type outgoing struct {
	slot  Slot
	spare *spare // where the bytes have moved, to free a slot of staging
}

// Offer opens a flow for a payload. If early is set, its chunks go without waiting for the receiver to accept it.
func (p *SendPipe) Offer(events SendEvents, payload Payload, copies *Copies[int64], early bool, body []byte) *Sender {
	s := &Sender{pipe: p, events: events, payload: payload, copies: copies}
	s.out.lead = Unlimited
	offer := frame{user: Messages, body: body}
	if early && p.needsNoCredit(payload) {
		offer.chunks = payload.Count
	}
	s.out.offer(p.staging.owner, (*senderSource)(s), p.node, offer)
	if early {
		p.pruneEarly()
		p.early.Push(s)
		p.measure(s)
		p.pump()
	}
	return s
}

// needsNoCredit reports whether all of a new payload will go early, and leave most of that allowance to those behind it.
func (p *SendPipe) needsNoCredit(payload Payload) bool {
	return p.early.Len() == 0 && p.earlyBytes+payload.Size <= p.limits.MinWindow/4
}

// Accepted reports whether the receiver has said that it has memory for the payload.
func (s *Sender) Accepted() bool { return s.accepted }

// Crossed returns the number of bytes that have.
func (s *Sender) Crossed() int64 { return s.crossed }

func (p *SendPipe) path() Path { return p.staging.owner.layer.network }

// measure makes the window follow the path.
func (p *SendPipe) measure(s *Sender) {
	chunkSize := s.payload.Size / max(s.payload.Count, 1)
	p.window = min(max(p.path().Window(p.node, chunkSize), p.limits.MinWindow), p.limits.MaxWindow)
}

// pump begins every chunk for which there is room.
func (p *SendPipe) pump() {
	p.pumpRepeats()
	p.pumpAccepted()
	p.pumpEarly()
}

// pumpRepeats heeds only the window. The receiver has memory waiting for these chunks, and may give no more credit until they come.
func (p *SendPipe) pumpRepeats() {
	for p.repeats.Len() > 0 {
		next := *p.repeats.At(0)
		if !next.sender.stopped && (p.underWay >= p.window || !next.sender.begin(next.index)) {
			return
		}
		p.repeats.Pop()
	}
}

// pumpAccepted may run a whole batch of credit beyond the window, so the receiver always comes to owe one.
func (p *SendPipe) pumpAccepted() {
	for p.accepted.Len() > 0 {
		s := *p.accepted.At(0)
		if s.stopped || s.begun == s.payload.Count {
			p.accepted.Pop()
			continue
		}
		if p.underWay >= p.window || p.aheadBytes >= p.window+p.limits.CreditBatch || !s.beginNext() {
			return
		}
		p.accepted.Push(p.accepted.Pop())
	}
}

func (p *SendPipe) pumpEarly() {
	for p.early.Len() > 0 {
		s := *p.early.At(0)
		if !s.hasEarlyChunks() {
			p.early.Pop()
			continue
		}
		if p.underWay >= p.window || !p.mayGoEarly() || !s.beginNext() {
			return
		}
	}
}

// hasEarlyChunks is false after a refusal, since more chunks would only be refused too.
func (s *Sender) hasEarlyChunks() bool {
	return !s.stopped && !s.accepted && s.begun < s.payload.Count && len(s.again) == 0
}

// pruneEarly drops the senders that have passed one which nobody receives, and which pumpEarly therefore never reaches.
// It waits until the queue has doubled, so that the cost for each sender stays flat.
func (p *SendPipe) pruneEarly() {
	if p.early.Len() < p.pruneAt {
		return
	}
	for range p.early.Len() {
		s := p.early.Pop()
		if s.hasEarlyChunks() {
			p.early.Push(s)
		}
	}
	p.pruneAt = 2 * p.early.Len()
}

// mayGoEarly allows what the path holds until the receiver's answer is back.
func (p *SendPipe) mayGoEarly() bool {
	return p.earlyBytes < p.limits.MinWindow || p.earlyBytes < min(p.path().InFlight(p.node), p.limits.MaxEarly)
}

func (s *Sender) beginNext() bool {
	if !s.begin(s.begun) {
		return false
	}
	s.begun++
	s.countAhead()
	return true
}

// begin reports false if staging has no slot for the chunk.
func (s *Sender) begin(index int64) bool {
	p := s.pipe
	offset, length := s.payload.Chunk(index)
	slot, found := p.slotFor(s.payload.Buffer, offset, length)
	if !found {
		return false
	}

	if s.chunks == nil {
		s.chunks = map[int64]outgoing{}
	}
	s.chunks[index] = outgoing{slot: slot}
	p.underWay += weight(length)
	if s.payload.Staged {
		s.copies.Ask(p.staging.owner, Fill, slot, offset, index)
	} else {
		s.put(index)
	}
	return true
}

// Copied says that the client has filled the slots through a ticket.
func (s *Sender) Copied(ticket int64) {
	for index := range s.copies.Done(ticket) {
		spilled := s.spill(index)
		s.put(index)
		if spilled {
			s.pipe.staging.retryStarved()
		}
	}
}

// spill moves a chunk from staging to a spare buffer, if the pipe's share of staging is less than its path holds.
func (s *Sender) spill(index int64) bool {
	p := s.pipe
	if !p.starved || p.held >= max(p.limits.MinWindow, p.path().InFlight(p.node)) {
		return false
	}
	slot := s.chunks[index].slot
	buffer := p.staging.owner.spare.take(len(slot.Memory))
	if buffer == nil {
		return false
	}
	hole := shm.Copy(buffer.memory, slot.Memory)
	if hole != nil {
		buffer.free()
		return false
	}
	p.free(slot)
	s.chunks[index] = outgoing{slot: Slot{Memory: buffer.memory}, spare: buffer}
	return true
}

func (s *Sender) put(index int64) {
	p := s.pipe
	c := s.chunks[index].slot.Chunk()
	c.Share = p.group
	c.Behind = s.payload.Size - s.payload.offsetOf(index+1)
	// While the window has room to spare, the outcome is receipt enough.
	c.Prompt = p.starved || p.underWay+c.Behind > p.limits.MinWindow/2
	s.out.Put(index, c)
}

// end frees a chunk that the links no longer have, and returns its length.
func (s *Sender) end(index int64) int64 {
	c := s.chunks[index]
	delete(s.chunks, index)
	length := int64(len(c.slot.Memory))
	s.pipe.underWay -= weight(length)
	s.pipe.free(c.slot)
	if c.spare != nil {
		c.spare.free()
	}
	return length
}

// countAhead brings the pipe's count of bytes without credit up to date with this sender's.
func (s *Sender) countAhead() {
	var ahead int64
	if !s.stopped && s.begun > s.out.credit {
		ahead = s.payload.offsetOf(s.begun) - s.payload.offsetOf(s.out.credit)
	}
	if s.accepted {
		s.pipe.aheadBytes += ahead - s.ahead
	} else {
		if ahead > 0 {
			ahead = weight(ahead)
		}
		s.pipe.earlyBytes += ahead - s.ahead
	}
	s.ahead = ahead
}

// Withdraw lets go of the payload, and asks the receiver for the outcome.
func (s *Sender) Withdraw(why Outcome) {
	s.out.Withdraw(why)
	s.stop()
}

// Close lets go of the payload, and tells nobody. It may be repeated.
func (s *Sender) Close() {
	s.out.Close()
	s.stop()
}

func (s *Sender) stop() {
	if s.stopped {
		return
	}
	s.stopped = true
	s.copies.Forget()
	for index := range s.chunks {
		s.end(index)
	}
	s.countAhead()
	s.payload.Buffer = region.Buffer{} // the pipe's queues may hold the sender for a while yet
	s.pipe.resume()
}

// senderSource is a Sender as the Source of its flow.
type senderSource Sender

func (source *senderSource) Sent(index int64) {
	s := (*Sender)(source)
	s.crossed += s.end(index)
	s.pipe.measure(s)
	s.pipe.resume()
}

// Refused frees the slot, so that a message that is never received holds no staging.
func (source *senderSource) Refused(index int64) {
	s := (*Sender)(source)
	s.out.Recall(index)
	s.end(index)
	at, _ := slices.BinarySearch(s.again, index)
	s.again = slices.Insert(s.again, at, index)
	s.pipe.resume()
}

func (source *senderSource) Credited() {
	s := (*Sender)(source)
	p := s.pipe
	if !s.accepted {
		p.earlyBytes -= s.ahead
		s.accepted, s.ahead = true, 0
		p.accepted.Push(s)
		s.events.Accepted()
	}
	for len(s.again) > 0 && s.again[0] < s.out.credit {
		p.repeats.Push(repeat{s, s.again[0]})
		s.again = s.again[1:]
	}
	s.countAhead()
	p.pump()
}

func (source *senderSource) Finished(outcome Outcome) {
	s := (*Sender)(source)
	s.stop()
	s.events.Finished(outcome)
}
