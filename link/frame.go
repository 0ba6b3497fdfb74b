package link

import (
	"errors"
	"fmt"

	"github.com/zeebo/xxh3"

	"p2pd/chunk"
	"p2pd/internal/stripe"
	"p2pd/internal/wire"
)

// Sizes of the fixed frames. Those on data links end in a checksum of their own, since a data link may be plain text.
const (
	segmentHeaderSize = 21
	chunkHeaderSize   = 28
	chunkTrailerSize  = 13
	receiptSize       = 5
	checksumSize      = 4

	// These flags are the top bits of a chunk's length and of a receipt's kind.
	packedFlag, strainedFlag = 1 << 31, 1 << 7
)

var errCorrupt = errors.New("checksum mismatch: the network corrupted data")

func appendSegmentHeader(to []byte, s stripe.Segment) []byte {
	return wire.Writer(to).U64(s.Seq).U64(s.Ack).Bool(s.More).Int(len(s.Data))
}

func parseSegmentHeader(p []byte) (s stripe.Segment, length int, err error) {
	r := wire.NewReader(p)
	s = stripe.Segment{Seq: r.U64(), Ack: r.U64(), More: r.Bool()}
	if length = r.Int(); length < 0 || length > stripe.MaxSegment {
		return s, 0, fmt.Errorf("control segment of %d bytes is above the limit of %d", uint32(length), stripe.MaxSegment)
	}
	return s, length, r.Err()
}

type chunkHeader struct {
	key     Key
	attempt uint32
	length  int
	packed  bool
}

func (h chunkHeader) encode(buf []byte) []byte {
	length := uint32(h.length)
	if h.packed {
		length |= packedFlag
	}
	return seal(wire.Writer(buf[:0]).U64(h.key.Flow).I64(h.key.Index).U32(h.attempt).U32(length))
}

func parseChunkHeader(p []byte) (chunkHeader, error) {
	r, err := unseal(p)
	h := chunkHeader{key: Key{Flow: r.U64(), Index: r.I64()}, attempt: r.U32()}
	length := r.U32()
	h.length, h.packed = int(length&^packedFlag), length&packedFlag != 0
	if err == nil && (h.length <= 0 || h.length > chunk.MaxSize) {
		err = fmt.Errorf("chunk of %d bytes is outside the limit of %d", uint32(h.length), chunk.MaxSize)
	}
	return h, errors.Join(err, r.Err())
}

// chunkTrailer follows the bytes. whole is false if the sender lost the memory midway and padded the rest.
type chunkTrailer struct {
	whole bool
	sum   uint64
}

func (t chunkTrailer) encode(buf []byte) []byte {
	return seal(wire.Writer(buf[:0]).Bool(t.whole).U64(t.sum))
}

func parseChunkTrailer(p []byte) (chunkTrailer, error) {
	r, err := unseal(p)
	t := chunkTrailer{whole: r.Bool(), sum: r.U64()}
	return t, errors.Join(err, r.Err())
}

// receipt goes back along a data link, whose reverse direction carries nothing else.
type receipt uint8

const (
	settled  receipt = iota // the oldest chunk has landed, or is no longer wanted
	missed                  // it was read but not used, and is still wanted
	pulse                   // it is still arriving: the link is slow, not dead
	garbled                 // its checksum did not match
	noMemory                // it is wanted, but no memory was lent for it
)

func (r receipt) encode(buf []byte) []byte { return seal(wire.Writer(buf[:0]).U8(uint8(r))) }

func parseReceipt(p []byte) (receipt, error) {
	r, err := unseal(p)
	kind := receipt(r.U8())
	if err == nil && kind&^strainedFlag > noMemory {
		err = fmt.Errorf("unknown receipt %d", kind)
	}
	return kind, errors.Join(err, r.Err())
}

func seal(w wire.Writer) []byte { return w.U32(uint32(xxh3.Hash(w))) }

func unseal(p []byte) (wire.Reader, error) {
	end := max(0, len(p)-checksumSize)
	if sum := wire.NewReader(p[end:]); sum.U32() != uint32(xxh3.Hash(p[:end])) {
		return wire.NewReader(p), errCorrupt
	}
	return wire.NewReader(p[:end]), nil
}

func (r receipt) outcome() stripe.Outcome {
	switch r {
	case settled:
		return stripe.Settled
	case noMemory:
		return stripe.Refused
	default:
		return stripe.Missed
	}
}
