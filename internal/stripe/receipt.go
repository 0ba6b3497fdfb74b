package stripe

import "time"

// HoldTime is how long a receipt is held on a path with no round trip to speak of.
const HoldTime = 10 * time.Millisecond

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

// Receipt answers the chunks of one link, which both ends number from 1 in the order in which they cross it.
// It also settles every earlier chunk that has had no receipt, so one may stand for many, and may be repeated.
type Receipt struct {
	Number  uint64
	Outcome Outcome
	// Held is how long the receiver kept it back, which is no fault of the link.
	Held time.Duration
}

// Result is a chunk whose memory a receipt has given back. Its Outcome is Settled or Refused.
type Result struct {
	Key
	Outcome Outcome
}

// Receipts decides when the receiving end of one link answers. A receipt goes back along the link at once if the sender
// waits for it, or if it is not Settled. Any other is held, and rides in the next segment on the control link.
type Receipts struct {
	count     uint64 // chunks read
	unsettled uint64 // the number of the last one that was not Settled

	held      uint64 // the number of the last one whose receipt was held
	heldSince time.Time
	owed      bool // no receipt has gone out for it
}

// Add records what became of the next chunk, and returns its receipt if that must go back now.
// prompt and answered are those of the chunk's [Attempt].
func (r *Receipts) Add(now time.Time, outcome Outcome, prompt bool, answered uint64) (Receipt, bool) {
	r.count++
	if outcome != Settled {
		r.unsettled = r.count
	}

	// The control link may overtake this one. A held receipt would then settle a chunk whose own receipt says otherwise.
	couldOvertake := answered < r.unsettled
	if prompt || outcome != Settled || couldOvertake {
		r.owed = false
		return Receipt{Number: r.count, Outcome: outcome}, true
	}

	r.held, r.heldSince, r.owed = r.count, now, true
	return Receipt{}, false
}

// Take returns the receipt that is being held, if there is one.
func (r *Receipts) Take(now time.Time) (Receipt, bool) {
	if !r.owed {
		return Receipt{}, false
	}
	r.owed = false
	return Receipt{Number: r.held, Held: now.Sub(r.heldSince)}, true
}

// Owed reports whether a receipt is being held.
func (r *Receipts) Owed() bool { return r.owed }

// Rewind owes the last held receipt again, since the control link that took it may have lost it.
func (r *Receipts) Rewind() { r.owed = r.held > 0 && r.held == r.count }
