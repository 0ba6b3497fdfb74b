package link

// How a chunk leaves:
//
//	put           the scheduler queues it, and assigns it to a link that has room
//	writeChunks   that link writes header, bytes and trailer; pack.go has the bytes that are compressed
//	readReceipts  the peer's receipt frees the room, and the handler hears of it

import (
	"errors"
	"io"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/fdio"
	"p2pd/internal/stripe"
)

// padding stands in for the rest of a chunk whose memory was taken back.
var padding [16 << 10]byte

// put needs Endpoint.mu.
func (b *bundle) put(now time.Time, c Chunk) {
	if b.scheduler.Len() == 0 {
		b.bulkProgress = now
	}
	b.scheduler.Put(now, c)
	b.lastPut = now
	if chunks := min(b.scheduler.Len(), stripe.MaxLinks); chunks > b.demand {
		b.demand = chunks
		b.poke()
	}
}

func (l *link) writeChunks() error {
	b, e := l.bundle, l.bundle.endpoint
	frame := make([]byte, chunkHeaderSize)
	for {
		e.mu.Lock()
		if l.ended {
			e.mu.Unlock()
			return nil
		}
		now := awake.Now()
		attempt, ok := b.scheduler.Next(now, l.lane)
		squeeze := ok && l.squeezes(now)
		if ok {
			l.lease.renew()
		}
		e.mu.Unlock()
		if !ok {
			<-l.wake
			continue
		}
		packed := attempt.Base != nil || squeeze && l.wireIsSlow(now) && l.compressible(attempt.Data)
		if err := l.writeChunk(attempt, packed, frame); err != nil {
			return err
		}
	}
}

func (l *link) writeChunk(attempt stripe.Attempt, packed bool, frame []byte) error {
	header := chunkHeader{key: attempt.Key, attempt: attempt.Number, length: len(attempt.Data), packed: packed}
	if _, err := l.conn.Write(header.encode(frame)); err != nil {
		return err
	}
	write := l.writePlain
	if packed {
		write = l.writePacked
	}
	whole, err := write(attempt)
	if err != nil {
		return err
	}
	if _, err := l.conn.Write(chunkTrailer{whole: whole, sum: l.lease.sum.Sum64()}.encode(frame)); err != nil {
		return err
	}
	return l.conn.Flush()
}

// writePlain reports false if the memory was taken back midway.
func (l *link) writePlain(attempt stripe.Attempt) (whole bool, err error) {
	data, e := attempt.Data, l.bundle.endpoint
	e.mu.Lock()
	l.sent.add(len(data))
	e.mu.Unlock()
	written, err := l.conn.writeLent(&l.lease, data, attempt.Backing)
	if !errors.Is(err, fdio.ErrRevoked) {
		return err == nil, err
	}
	for ; written < len(data); written += len(padding) {
		if _, err := l.conn.Write(padding[:min(len(padding), len(data)-written)]); err != nil {
			return false, err
		}
		if err := l.conn.Flush(); err != nil {
			return false, err
		}
	}
	return false, nil
}

func (l *link) readReceipts() error {
	b := l.bundle
	frame := make([]byte, receiptSize)
	for {
		if _, err := io.ReadFull(l.conn, frame); err != nil {
			return err
		}
		kind, err := parseReceipt(frame)
		if err != nil {
			return err
		}
		var key Key
		var sent bool
		err = l.report(func(now time.Time) (err error) {
			b.bulkProgress, b.peerStrained, kind = now, kind&strainedFlag != 0, kind&^strainedFlag
			// The backing of a recalled chunk may have been reused before the kernel had read it.
			if kind == garbled && l.lane.OldestWanted() {
				return errCorrupt
			}
			if kind != pulse {
				key, sent, err = b.scheduler.Receipt(now, l.lane, kind.outcome())
			}
			return err
		}, func(h Handler) {
			switch {
			case sent && kind == noMemory:
				h.Refused(b.peer.name, key)
			case sent:
				h.Sent(b.peer.name, key)
			}
		})
		if err != nil {
			return err
		}
	}
}
