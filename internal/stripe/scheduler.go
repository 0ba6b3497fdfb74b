package stripe

import (
	"errors"
	"math"
	"slices"
	"time"
)

// FarRTT divides paths within a site from those between sites, on which links ask for BBR.
const FarRTT = 5 * time.Millisecond

// tailTolerance is how much later than the best lane another may finish and still be given a chunk of the tail.
// Rates are noisy, and waiting for a marginally better lane leaves the rest idle.
const tailTolerance = 1.25

// assumedPathRate, in bytes a second, sizes windows until a path has been measured.
const assumedPathRate = 125e6

// Outcome is what a receipt says of one copy of a chunk.
type Outcome uint8

const (
	// Settled means that the chunk has landed, or is not wanted.
	Settled Outcome = iota
	// Missed means that this copy could not be used, and another is needed.
	Missed
	// Refused means that the chunk is wanted, but no memory was lent for it. It goes back to whoever put it.
	Refused
)

// Scheduler assigns outgoing chunks to lanes. A chunk's life:
//
//	Put      it joins the backlog
//	assign   a lane with room, that would not finish it too late, takes it
//	Next     that lane's link starts to write it
//	Receipt  the receiver has it, and its memory is the caller's again
//
// If its lane ends or stalls first, or the receiver could not use that copy, it
// rejoins the backlog at the front. The zero value is ready for use.
type Scheduler struct {
	lanes   []*Lane
	backlog backlog
	parcels map[Key]*parcel
	spare   []*parcel

	// Delivered counts the bytes that have receipts, and Settled their chunks.
	Delivered, Settled int64
}

// Attempt is one copy of a chunk for a link to write.
type Attempt struct {
	Key
	Number     uint32
	Data, Base []byte
	Backing    Backing
}

// Len returns the number of chunks that have been put and are neither settled nor recalled.
func (s *Scheduler) Len() int { return len(s.parcels) }

// Waiting returns the number of chunks that no lane has been given. It may count some that have just been recalled.
func (s *Scheduler) Waiting() int {
	waiting := s.backlog.resends.Len()
	for _, f := range s.backlog.flows {
		waiting += f.parcels.Len()
	}
	return waiting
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

// AddLane starts to use a link whose idle round trip is rtt.
func (s *Scheduler) AddLane(now time.Time, carrier Carrier, rtt time.Duration) *Lane {
	l := &Lane{carrier: carrier, rtt: rtt}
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

// Put lends a chunk's memory until Receipt returns its key or it is recalled.
func (s *Scheduler) Put(now time.Time, c Chunk) {
	if s.parcels == nil {
		s.parcels = map[Key]*parcel{}
	}
	s.Recall(c.Key)
	p := reuse(&s.spare)
	*p = parcel{Chunk: c, put: now}
	s.parcels[c.Key] = p
	s.backlog.push(p)
	s.assign(now)
}

// Recall takes a chunk's memory back. No link touches it afterwards.
func (s *Scheduler) Recall(key Key) {
	p := s.parcels[key]
	if p == nil {
		return
	}
	delete(s.parcels, key)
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
		if f.parcel.done {
			s.drop(now, l, f, false)
			s.assign(now)
			continue
		}
		f.begun = now
		l.flying.Push(f)
		l.writing = f.parcel
		return Attempt{Key: f.parcel.Key, Number: f.attempt, Data: f.parcel.Data, Base: f.parcel.Base, Backing: f.parcel.Backing}, true
	}
	return Attempt{}, false
}

// Receipt accounts for the oldest chunk written to l. If that settles or refuses the chunk, it returns its key and true.
func (s *Scheduler) Receipt(now time.Time, l *Lane, outcome Outcome) (Key, bool, error) {
	if l.flying.Len() == 0 {
		return Key{}, false, errors.New("receipt for a chunk that was never sent")
	}
	f := l.flying.Pop()
	key, first := f.parcel.Key, outcome != Missed && !f.parcel.done
	l.measure(now, f)
	if first {
		s.Delivered += f.size
		s.Settled++
		s.Recall(key)
	}
	s.drop(now, l, f, first && outcome == Settled)
	s.assign(now)
	return key, first, nil
}

// Tick finds lanes whose oldest chunk is overdue and sends their chunks elsewhere too.
// A stalled lane is used again as soon as it produces a receipt.
func (s *Scheduler) Tick(now time.Time) {
	typical, _ := s.rates()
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
		l := s.choose(p)
		if l == nil {
			return
		}
		s.backlog.pop()
		resent := p.attempts > 0
		if resent {
			l.Resent++
		}
		// The trial comes first, so that the copy that counts is the later attempt, and evicts it.
		if slow := s.dueForTrial(now, l); slow != nil {
			slow.take(now, p, true, false)
		}
		l.take(now, p, false, resent)
	}
}

// dueForTrial returns an idle lane that was far slower than the chosen one when it was last measured, a while ago.
// It is measured again with a spare copy, which delays nothing if it is still slow.
func (s *Scheduler) dueForTrial(now time.Time, chosen *Lane) *Lane {
	for _, l := range s.lanes {
		if l.usable() && l.flights() == 0 && now.Sub(l.measured) > staleAfter && l.Rate() > 0 && l.Rate() < chosen.Rate()/2 {
			return l
		}
	}
	return nil
}

// choose returns the lane with room that would finish p first, or nil if p is better off waiting for a busy one.
func (s *Scheduler) choose(p *parcel) *Lane {
	typical, total := s.rates()
	size := int64(len(p.Data))
	// The time that the rest of the transfer needs anyway. A lane that finishes within it delays nothing.
	horizon := float64(p.Behind) / total
	var chosen *Lane
	soonest, chosenFinish := math.Inf(1), math.Inf(1)
	for _, l := range s.lanes {
		if !l.usable() {
			continue
		}
		finish := l.finish(size, l.rateOr(typical))
		soonest = min(soonest, finish)
		if l.hasRoom() && finish < chosenFinish {
			chosen, chosenFinish = l, finish
		}
	}
	if chosenFinish > max(horizon, soonest*tailTolerance) {
		return nil
	}
	return chosen
}

// rates returns the mean rate of the measured, usable lanes, and the estimated sum over all usable ones.
func (s *Scheduler) rates() (typical, total float64) {
	var sum, measured, usable float64
	for _, l := range s.lanes {
		if l.usable() {
			usable++
			if rate := l.Rate(); rate > 0 {
				sum, measured = sum+rate, measured+1
			}
		}
	}
	typical = assumedRate
	if measured > 0 {
		typical = sum / measured
	}
	return typical, typical * max(usable, 1)
}

func (s *Scheduler) unassign(now time.Time, l *Lane) {
	for l.assigned.Len() > 0 {
		s.drop(now, l, l.assigned.Pop(), false)
	}
}

// abandon stops counting on one copy, and queues the chunk again if that was its last hope.
func (s *Scheduler) abandon(f *flight) {
	if f.abandoned {
		return
	}
	p := f.parcel
	f.abandoned = true
	if p.hopes--; p.hopes == 0 && !p.done && !p.queued {
		s.backlog.push(p)
	}
}

// drop forgets a flight that has been taken off its lane.
func (s *Scheduler) drop(now time.Time, l *Lane, f flight, counted bool) {
	s.abandon(&f)
	l.leave(now, f, counted)
	f.parcel.copies--
	s.recycle(f.parcel)
}

func (s *Scheduler) recycle(p *parcel) {
	if p.done && p.copies == 0 && !p.queued {
		s.spare = append(s.spare, p)
	}
}
