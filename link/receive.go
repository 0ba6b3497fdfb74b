package link

// How a chunk arrives:
//
//	readChunks  its header names the memory that was lent for it, and this link becomes its one writer
//	readBody    the bytes go straight there, or through the codec, or nowhere if the chunk is unwanted or the link is evicted
//	readChunk   the trailer vouches for them; a receipt goes back, and the handler hears of it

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

func (l *link) readChunks() error {
	r := chunkReader{link: l, frame: make([]byte, chunkHeaderSize)}
	for {
		if _, err := io.ReadFull(l.conn, r.frame); err != nil {
			return err
		}
		header, err := parseChunkHeader(r.frame)
		if err == nil {
			err = r.readChunk(header)
		}
		if err != nil {
			return err
		}
	}
}

func (r *chunkReader) readChunk(header chunkHeader) error {
	b, e := r.bundle, r.bundle.endpoint
	e.mu.Lock()
	unexpected := !r.ended && !b.landing.Expects(header.key)
	e.mu.Unlock()
	wanted := unexpected && e.handler.Arriving(b.peer.name, header.key, header.length)
	memory, expected, err := r.begin(header)
	if err != nil {
		return err
	}
	var landed, done bool
	begun := r.answered
	intact, err := r.readBody(memory, header)
	unused := missed
	if errors.Is(err, errGarbled) {
		unused, err = garbled, nil
	}
	if err == nil {
		err = r.report(func(now time.Time) error {
			r.received.add(r.wire)
			landed, done = b.landing.End(r.link, header.key, intact)
			r.trace(stripe.Trip{Key: header.key, Size: int64(header.length), Attempt: header.attempt, Counted: landed, Put: begun, Assigned: begun, Begun: begun, Ended: now})
			return nil
		}, func(h Handler) {
			if landed {
				h.Landed(b.peer.name, header.key)
			}
		})
	}
	switch {
	case err != nil:
		e.mu.Lock()
		defer e.mu.Unlock()
		b.landing.End(r.link, header.key, false)
		return err
	case wanted && !expected:
		return r.answer(noMemory)
	case done:
		return r.answer(settled)
	}
	return r.answer(unused)
}

func (r *chunkReader) begin(header chunkHeader) (memory []byte, expected bool, err error) {
	b, e := r.bundle, r.bundle.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	if r.ended {
		return nil, false, io.EOF
	}
	r.lease.renew()
	r.answered = awake.Now()
	r.heard = r.answered
	memory, err = b.landing.Begin(r.link, header.key, header.attempt, header.length)
	return memory, b.landing.Expects(header.key), err
}

// readBody consumes a chunk's bytes and trailer, and reports whether memory now holds the chunk.
func (r *chunkReader) readBody(memory []byte, header chunkHeader) (intact bool, err error) {
	if r.wire = 0; header.packed {
		intact, err = r.readPacked(memory, header.length)
	} else {
		intact, err = r.readPlain(memory, header.length, &r.lease)
	}
	undecoded := errors.Is(err, errGarbled)
	if err != nil && !undecoded {
		return false, err
	}
	if _, err := io.ReadFull(r.conn, r.frame[:chunkTrailerSize]); err != nil {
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
		if read += n; errors.Is(err, fdio.ErrRevoked) {
			memory, err = nil, nil
		}
		if err == nil && awake.Since(r.answered) > pulseInterval {
			err = r.answer(pulse)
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

func (r *chunkReader) answer(kind receipt) error {
	if r.answered = awake.Now(); r.bundle.endpoint.strained() {
		kind |= strainedFlag
	}
	if _, err := r.conn.Write(kind.encode(r.frame)); err != nil {
		return err
	}
	return r.conn.Flush()
}
