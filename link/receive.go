package link

// How a chunk arrives:
//
//	begin     its header names the memory that was lent for it, or the handler is asked; this link becomes its one writer
//	readBody  the bytes go straight there, or through the codec, or nowhere if the chunk is unwanted or the link is evicted
//	finish    the trailer has vouched for them; a receipt goes back or is held, and the handler hears of it

import (
	"errors"
	"io"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/fdio"
	"p2pd/internal/stripe"
)

const (
	// pulseInterval is well within silenceLimit.
	pulseInterval = 500 * time.Millisecond
	// discardStep is the scratch space for chunks that nobody wants.
	discardStep = 64 << 10
)

var errGarbled = errors.New("the chunk does not match its checksum")

// chunkReader is the state of an incoming link's goroutine.
type chunkReader struct {
	*link
	frame, scratch []byte
	answered       time.Time
	wire           int   // the bytes of the current chunk, as they came
	own            lease // for buffers, which nobody takes back
}

// arrival is a chunk that is being read.
type arrival struct {
	chunkHeader
	begun   time.Time
	memory  []byte // nil if the bytes are discarded
	refused bool   // the handler wants it, and has lent no memory
	intact  bool
	garbled bool
}

func (l *link) readChunks() error {
	r := chunkReader{link: l, frame: make([]byte, chunkHeaderSize)}
	for {
		err := r.readChunk()
		if err != nil {
			return err
		}
	}
}

func (r *chunkReader) readChunk() error {
	_, err := io.ReadFull(r.conn, r.frame)
	if err != nil {
		return err
	}
	header, err := parseChunkHeader(r.frame)
	if err != nil {
		return err
	}
	a, err := r.begin(header)
	if err != nil {
		return err
	}

	err = r.lease.survive(a.memory, func() (err error) {
		a.intact, err = r.readBody(a.memory, header)
		return err
	})
	a.garbled = errors.Is(err, errGarbled)
	if err == nil || a.garbled {
		err = r.finish(a)
	}
	if err != nil {
		r.bundle.peer.mu.Lock()
		defer r.bundle.peer.mu.Unlock()
		r.bundle.landing.End(r.link, header.key, false)
	}
	return err
}

func (r *chunkReader) begin(header chunkHeader) (arrival, error) {
	b, a := r.bundle, arrival{chunkHeader: header}
	var expected bool
	claim := func(now time.Time) (err error) {
		r.lease.renew()
		r.answered, a.begun = now, now
		expected = b.landing.Expects(header.key)
		a.memory, err = b.landing.Begin(r.link, header.key, header.attempt, header.length)
		return err
	}

	err := r.hear(claim)
	if err != nil || expected {
		return a, err
	}

	wanted := b.endpoint.handler.Arriving(b.peer.name, header.key, header.length)
	err = r.hear(claim)
	a.refused = wanted && !expected
	return a, err
}

func (r *chunkReader) finish(a arrival) error {
	b := r.bundle
	var landed, answerNow bool
	var kind receiptKind
	var receipt stripe.Receipt
	err := r.hear(func(now time.Time) error {
		var done bool
		landed, done = b.landing.End(r.link, a.key, a.intact)
		kind = a.receiptKind(done)

		// It is held before the handler hears of it, so that it rides with whatever the handler says.
		receipt, answerNow = r.receipts.Add(now, kind.outcome(), a.prompt || !b.canHoldReceipts(), a.answered)
		if !answerNow {
			b.hold(now)
		}

		r.received.add(r.wire)
		r.trace(stripe.Trip{Key: a.key, Size: int64(a.length), Attempt: a.attempt, Counted: landed, Put: a.begun, Assigned: a.begun, Begun: a.begun, Ended: now})
		b.tickWithin(now, chunkTick)
		return nil
	})
	if err != nil {
		return err
	}

	// The receipt goes first. The handler may set off more chunks, and the sender must not take this lane for busy.
	if answerNow {
		err = r.answer(kind, receipt.Number)
	}
	if landed {
		b.endpoint.handler.Landed(b.peer.name, a.key)
	}
	return err
}

// receiptKind takes whether the chunk needs no further copy.
func (a arrival) receiptKind(done bool) receiptKind {
	switch {
	case a.refused:
		return noMemory
	case done:
		return settled
	case a.garbled:
		return garbled
	}
	return missed
}

// readBody consumes a chunk's bytes and trailer, and reports whether memory now holds the chunk.
func (r *chunkReader) readBody(memory []byte, header chunkHeader) (intact bool, err error) {
	r.wire = 0
	if header.packed {
		intact, err = r.readPacked(memory, header.length)
	} else {
		intact, err = r.readPlain(memory, header.length, &r.lease)
	}
	undecoded := errors.Is(err, errGarbled)
	if err != nil && !undecoded {
		return false, err
	}
	_, err = io.ReadFull(r.conn, r.frame[:chunkTrailerSize])
	if err != nil {
		return false, err
	}
	trailer, err := parseChunkTrailer(r.frame[:chunkTrailerSize])
	intact = err == nil && trailer.whole && intact
	if err == nil && undecoded || intact && trailer.sum != r.lease.sum.Sum64() {
		return false, errGarbled
	}
	return intact, err
}

// readPlain consumes length bytes, and reports whether all went into memory.
func (r *chunkReader) readPlain(memory []byte, length int, under *lease) (intact bool, err error) {
	for read := 0; read < length; {
		var n int
		if memory != nil {
			n, err = r.conn.readLent(under, memory[read:])
		} else {
			n, err = r.discard(length - read)
		}
		read += n
		if errors.Is(err, fdio.ErrRevoked) {
			memory, err = nil, nil
		}
		if err == nil && awake.Since(r.answered) > pulseInterval {
			err = r.answer(pulse, 0)
		}
		if err != nil {
			return false, err
		}
	}
	r.wire += length
	return memory != nil, nil
}

func (r *chunkReader) discard(most int) (int, error) {
	if r.scratch == nil {
		r.scratch = make([]byte, discardStep)
	}
	return r.conn.Read(r.scratch[:min(most, discardStep)])
}
