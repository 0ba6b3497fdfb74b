package stripe

import (
	"errors"
	"slices"
	"time"
)

// FarRTT divides paths within a site from those between sites, on which links ask for BBR.
const FarRTT = 5 * time.Millisecond

// assumedPathRate, in bytes a second, sizes windows until a path has been measured.
const assumedPathRate = 125e6

// bulkBytes divides small transfers, whose receipts can wait, from those that need them to keep their lanes' rates fresh.
const bulkBytes = 2 << 20

// Scheduler assigns outgoing chunks to lanes. A chunk's life:
//
//	Put      it joins the backlog
//	assign   a lane with room, that would not finish it too late, takes it
//	Next     that lane's link starts to write it
//	Answer   the receiver has it, and its memory is the caller's again
//
// If its lane ends or stalls first, or the receiver could not use that copy, it
// rejoins the backlog at the front. The zero value is ready for use.
type Scheduler struct {
	lanes   []*Lane
	backlog backlog
	chunks  map[Key]*chunk
	spare   []*chunk
	bytes   int64 // in chunks

	// Delivered counts the bytes that have receipts, and Settled their chunks.
	Delivered, Settled int64
}

// Attempt is one copy of a chunk for a link to write.
type Attempt struct {
	Key
	Number     uint32
	Data, Base []byte
	Backing    Backing
	// Prompt asks for the receipt at once, and Answered is how many of the link's chunks have had theirs.
	Prompt   bool
	Answered uint64
}

// Len returns the number of chunks that have been put and are neither settled nor recalled.
func (s *Scheduler) Len() int { return len(s.chunks) }

// Waiting returns the number of chunks that no lane has been given. It may count some that have just been recalled.
func (s *Scheduler) Waiting() int {
	waiting := s.backlog.resends.Len()
	for _, f := range s.backlog.shares {
		waiting += f.chunks.Len()
	}
	return waiting
}

// Starting reports whether some lane that was idle has been given a chunk, and its link has not begun to write it.
func (s *Scheduler) Starting() bool {
	return slices.ContainsFunc(s.lanes, func(l *Lane) bool { return l.assigned.Len() > 0 && l.flying.Len() == 0 })
}

// Saturated reports whether chunks are waiting for lanes, so that the links are what limits speed.
func (s *Scheduler) Saturated() bool { return s.backlog.peek() != nil }

// Window returns how many bytes keep the given number of links busy with chunks of the given size.
func (s *Scheduler) Window(links int, chunkSize int64) int64 {
	total := int64(max(0, links-len(s.lanes))) * minFlights * chunkSize
	for _, l := range s.lanes {
		total += max(minFlights*chunkSize, l.window()+chunkSize)
	}
	// The extra is what is being staged while the rest is on the wire.
	return total + total/4
}

// InFlight returns twice what the lanes carry in a round trip. Until one has been measured, it guesses from rtt.
func (s *Scheduler) InFlight(rtt time.Duration) int64 {
	var total float64
	for _, l := range s.lanes {
		total += l.Rate() * 2 * l.rtt.Seconds()
	}
	if total == 0 {
		total = assumedPathRate * 2 * rtt.Seconds()
	}
	return int64(total)
}

// BandwidthDelay returns what the paths carry in a round trip, or 0 until one has been measured.
// Where lanes share a bottleneck that is far less than their own rates add up to.
func (s *Scheduler) BandwidthDelay() int64 {
	s.surveyPaths()
	var total float64
	for _, l := range s.lanes {
		if l.usable() {
			total += l.path.Rate() * l.rtt.Seconds() / float64(l.path.lanes)
		}
	}
	return int64(total)
}

// AddLane starts to use a link whose idle round trip is rtt. It may share its path with others.
func (s *Scheduler) AddLane(now time.Time, carrier Carrier, rtt time.Duration, path *Path) *Lane {
	l := &Lane{carrier: carrier, rtt: rtt, path: path}
	s.lanes = append(s.lanes, l)
	s.assign(now)
	return l
}

// RemoveLane evicts a lane's link and sends its unsettled chunks elsewhere.
func (s *Scheduler) RemoveLane(now time.Time, l *Lane) {
	s.lanes = slices.DeleteFunc(s.lanes, func(other *Lane) bool { return other == l })
	l.carrier.Evict()
	l.writing = nil
	for l.flying.Len() > 0 {
		s.drop(now, l, l.flying.Pop(), false)
	}
	s.unassign(now, l)
	s.assign(now)
}

// Put lends a chunk's memory until Answer returns its key or it is recalled.
func (s *Scheduler) Put(now time.Time, c Chunk) {
	if s.chunks == nil {
		s.chunks = map[Key]*chunk{}
	}
	s.Recall(c.Key)
	p := reuse(&s.spare)
	*p = chunk{Chunk: c, put: now}
	s.chunks[c.Key] = p
	s.bytes += int64(len(c.Data))
	s.backlog.push(p)
	s.assign(now)
}

// Recall takes a chunk's memory back. No link touches it afterwards.
func (s *Scheduler) Recall(key Key) {
	p := s.chunks[key]
	if p == nil {
		return
	}
	delete(s.chunks, key)
	s.bytes -= int64(len(p.Data))
	p.done, p.Data, p.Base = true, nil, nil
	for _, l := range s.lanes {
		if l.writing == p {
			l.carrier.Evict()
			l.writing = nil
		}
	}
	s.recycle(p)
}

// Next returns the chunk that l's link should write now. Calling it also says that the previous one has been written.
func (s *Scheduler) Next(now time.Time, l *Lane) (Attempt, bool) {
	l.writing = nil
	for l.assigned.Len() > 0 {
		f := l.assigned.Pop()
		if f.chunk.done {
			s.drop(now, l, f, false)
			s.assign(now)
			continue
		}
		f.begun = now
		l.flying.Push(f)
		l.writing = f.chunk
		prompt := s.awaits(f) || l.flying.Len() >= maxUnasked
		if prompt {
			l.prompted = l.answered + uint64(l.flying.Len())
		}
		c := f.chunk
		return Attempt{Key: c.Key, Number: f.attempt, Data: c.Data, Base: c.Base, Backing: c.Backing, Prompt: prompt, Answered: l.answered}, true
	}
	return Attempt{}, false
}

// awaits reports whether anything waits for a flight's receipt.
func (s *Scheduler) awaits(f flight) bool {
	return f.chunk.Prompt || f.resent || s.bulk(f.chunk) || s.Saturated()
}

// bulk reports whether c is part of, or among, a large amount of data.
func (s *Scheduler) bulk(c *chunk) bool { return s.bytes+c.Behind > bulkBytes }

// Bulk reports whether a large amount of data has been put.
func (s *Scheduler) Bulk() bool { return s.bytes > bulkBytes }

// Answer takes a receipt for chunks that were written to l, and appends those whose memory it gives back.
func (s *Scheduler) Answer(now time.Time, l *Lane, r Receipt, results []Result) ([]Result, error) {
	if r.Number > l.answered+uint64(l.flying.Len()) {
		return results, errors.New("receipt for a chunk that was never sent")
	}

	for l.answered < r.Number {
		f := l.flying.Pop()
		l.count(now, f)
		f.ended = later(f.begun, now.Add(-r.Held))
		l.path.measure(f, l.rtt)

		// Nothing says when the earlier ones arrived.
		outcome := Settled
		if l.answered == r.Number {
			outcome = r.Outcome
			l.measure(now, f)
		}

		givenBack := outcome != Missed && !f.chunk.done
		if givenBack {
			results = append(results, Result{f.chunk.Key, outcome})
			s.Delivered += f.size
			s.Settled++
			s.Recall(f.chunk.Key)
		}
		s.drop(now, l, f, givenBack && outcome == Settled)
	}
	s.assign(now)
	return results, nil
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// Tick finds lanes whose oldest chunk is overdue and sends their chunks elsewhere too.
// A stalled lane is used again as soon as it produces a receipt.
func (s *Scheduler) Tick(now time.Time) {
	typical := s.typicalRate()
	// Until some lane has been measured, a slow path cannot be told from a stalled link, and copies would only add to its load.
	measured := slices.ContainsFunc(s.lanes, func(l *Lane) bool { return l.Rate() > 0 })
	for _, l := range s.lanes {
		// A link that has not begun its chunk is waiting for a processor, and would have no receipt to recover by.
		if !measured || l.stalled || l.flying.Len() == 0 || !l.overdue(now, typical) {
			continue
		}
		l.stalled = true
		for i := range l.flying.Len() {
			s.abandon(l.flying.At(i))
		}
		s.unassign(now, l)
	}
	s.assign(now)
}

func (s *Scheduler) assign(now time.Time) {
	for p := s.backlog.peek(); p != nil; p = s.backlog.peek() {
		if p.done {
			s.backlog.pop()
			s.recycle(p)
			continue
		}
		l := s.choose(now, p)
		if l == nil {
			return
		}
		s.backlog.pop()
		resent := p.attempts > 0
		if resent {
			l.Resent++
		}
		// The trial comes first, so that the copy that counts is the later attempt, and evicts it.
		slow := s.dueForTrial(now, l)
		if slow != nil {
			slow.take(now, p, true, false)
		}
		l.take(now, p, false, resent)
	}
}

func (s *Scheduler) unassign(now time.Time, l *Lane) {
	for l.assigned.Len() > 0 {
		s.drop(now, l, l.assigned.Pop(), false)
	}
}

// abandon stops counting on one copy, and queues the chunk again if that was its last live copy.
func (s *Scheduler) abandon(f *flight) {
	if f.abandoned {
		return
	}
	p := f.chunk
	f.abandoned = true
	p.live--
	if p.live == 0 && !p.done && !p.queued {
		s.backlog.push(p)
	}
}

// drop forgets a flight that has been taken off its lane.
func (s *Scheduler) drop(now time.Time, l *Lane, f flight, counted bool) {
	s.abandon(&f)
	l.leave(now, f, counted)
	f.chunk.copies--
	s.recycle(f.chunk)
}

func (s *Scheduler) recycle(p *chunk) {
	if p.done && p.copies == 0 && !p.queued {
		s.spare = append(s.spare, p)
	}
}
