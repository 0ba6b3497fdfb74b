package link

// How a chunk is answered. [stripe.Receipts] decides which of two ways a receipt takes:
//
//	answer        back along the data link, at once; readReceipts takes it
//	takeReceipts  in the next segment on the control link, or in one of its own after holdTime; readControl takes it
//
// Either way it ends in applyReceipt, which frees the lane's room, and in tell.

import (
	"io"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/stripe"
)

// holdTime is how long a receipt waits for a segment to ride in. A transfer's last chunk comes later on a longer path.
func (b *bundle) holdTime() time.Duration { return stripe.HoldTime + b.roundTrip()/2 }

// canHoldReceipts reports whether the control link would carry one soon.
func (b *bundle) canHoldReceipts() bool {
	return b.controlLink != nil && b.control.Backlog() < 2*ackBytes
}

// hold notes that a link is holding a receipt.
func (b *bundle) hold(now time.Time) {
	if b.holdingSince.IsZero() {
		b.holdingSince = now
	}
}

// takeReceipts appends the receipts that the bundle's links are holding.
func (b *bundle) takeReceipts(to []heldReceipt) []heldReceipt {
	if b.holdingSince.IsZero() {
		return to
	}
	b.holdingSince = time.Time{}

	now, strained := awake.Now(), b.endpoint.strained()
	for _, l := range b.links {
		r, owed := l.receipts.Take(now)
		if owed {
			to = append(to, heldReceipt{tag: l.tag, generation: l.generation, number: r.Number, held: r.Held, strained: strained})
		}
	}
	return to
}

// rewindReceipts repeats, for a new control link, those that the old one may have lost.
func (b *bundle) rewindReceipts(now time.Time) {
	for _, l := range b.links {
		l.receipts.Rewind()
		if l.receipts.Owed() {
			b.hold(now)
		}
	}
}

// answer sends a receipt back along the data link.
func (r *chunkReader) answer(kind receiptKind, number uint64) error {
	e := r.bundle.endpoint
	r.answered = awake.Now()
	e.frames.receipts.Add(1)
	return writeFrame(r.conn, receipt{kind: kind, number: number, strained: e.strained()}.encode(r.frame))
}

func (l *link) readReceipts() error {
	frame := make([]byte, receiptSize)
	var results []stripe.Result
	for {
		_, err := io.ReadFull(l.conn, frame)
		if err != nil {
			return err
		}
		r, err := parseReceipt(frame)
		if err != nil {
			return err
		}

		err = l.hear(func(now time.Time) (err error) {
			results, err = l.applyReceipt(now, r, 0, results[:0])
			return err
		})
		if err != nil {
			return err
		}
		l.bundle.tell(results)
	}
}

// applyHeldReceipts appends the chunks that they give back. It needs the peer's lock.
func (b *bundle) applyHeldReceipts(now time.Time, receipts []heldReceipt, results []stripe.Result) []stripe.Result {
	for _, h := range receipts {
		l := b.links[h.tag]
		if l == nil || l.role != Outgoing || l.generation != h.generation {
			continue // that link has ended, and its chunks have gone elsewhere
		}
		l.heard = now

		var err error
		results, err = l.applyReceipt(now, receipt{kind: settled, number: h.number, strained: h.strained}, h.held, results)
		if err != nil {
			b.detach(l, err)
		}
	}
	return results
}

// applyReceipt appends the chunks that it gives back. It needs the peer's lock.
func (l *link) applyReceipt(now time.Time, r receipt, held time.Duration, results []stripe.Result) ([]stripe.Result, error) {
	b := l.bundle
	b.bulkProgress, b.peerStrained = now, r.strained
	if r.kind == pulse {
		return results, nil
	}

	// The backing of a recalled chunk may have been reused before the kernel had read it, which is no fault of the network.
	if r.kind == garbled && l.lane.Wanted(r.number) {
		return results, errCorrupt
	}
	return b.scheduler.Answer(now, l.lane, stripe.Receipt{Number: r.number, Outcome: r.kind.outcome(), Held: held}, results)
}

// tell gives chunks back to the handler. No lock may be held.
func (b *bundle) tell(results []stripe.Result) {
	for _, r := range results {
		if r.Outcome == stripe.Refused {
			b.endpoint.handler.Refused(b.peer.name, r.Key)
		} else {
			b.endpoint.handler.Sent(b.peer.name, r.Key)
		}
	}
}
