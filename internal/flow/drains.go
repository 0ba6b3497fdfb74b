package flow

// drains is the chunks that have landed in a client's staging, and that it has not yet been asked to copy out.
// In the middle of a large payload it is asked for several at a time, which takes one frame and one wake-up.
type drains struct {
	chunks []landedChunk
	bytes  int64
}

type landedChunk struct {
	receiver *Receiver
	index    int64
}

// drainSoon has the client copy a chunk out: now if anything waits for that, and otherwise with later ones.
func (r *Receiver) drainSoon(index, length int64) {
	p, s := r.pipe, r.pipe.staging
	s.drains.chunks = append(s.drains.chunks, landedChunk{r, index})
	s.drains.bytes += length

	// Batches shrink toward the end, so that little is left to copy once the last chunk has crossed.
	behind := r.payload.Size - r.arrived - length
	batchIsFull := s.drains.bytes >= min(p.limits.MaxUndrained/2, behind/4)
	if batchIsFull || len(s.starved) > 0 || r.mayBeAwaited(length) {
		s.askForDrains()
	}
}

// mayBeAwaited reports whether the client may be waiting for a chunk of the batch, with no other on its way to complete that.
// A client that gathers a long description keeps the slots that have overtaken it, and enough of those stop the credit.
func (r *Receiver) mayBeAwaited(justLanded int64) bool {
	creditFlows := r.pipe.undrainedBytes <= r.pipe.limits.MaxUndrained
	moreIsComing := r.arrived+justLanded < r.payload.offsetOf(r.in.expected)
	if creditFlows || moreIsComing {
		return false
	}

	// None has been overtaken if the batch has just the last chunks that were placed.
	lowest, count := r.in.expected, int64(0)
	for _, landed := range r.pipe.staging.drains.chunks {
		if landed.receiver == r {
			lowest = min(lowest, landed.index)
			count++
		}
	}
	return lowest+count < r.in.expected
}

func (s *Staging) askForDrains() {
	for _, landed := range s.drains.chunks {
		r := landed.receiver
		slot, held := r.slots[landed.index]
		if held { // otherwise the receiver has been closed
			r.copies.Ask(s.owner, Drain, slot, r.payload.offsetOf(landed.index), landed.index)
		}
	}
	clear(s.drains.chunks)
	s.drains = drains{chunks: s.drains.chunks[:0]}
}
