package chunk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"
)

const (
	// BlockSize is the most that [Encode] takes. A block and its planes stay in a core's own cache.
	BlockSize = 256 << 10

	// MaxOverhead is the most by which an encoded block is longer than the original.
	MaxOverhead = 32
)

// An encoded block is the XXH3-64 of the original, a method byte, and what the method calls for.
// Integers are little-endian. The original's length is not in it.
const (
	checksumSize = 8
	headerSize   = checksumSize + 1

	// methodZstd is followed by a zstd frame. Every other method is a [layout], followed by planes.
	methodZstd = 0

	// worthwhileBits is the cost of a byte at which 5% is saved.
	worthwhileBits = 8 * 0.95
)

var (
	errMalformed = errors.New("the compressed block is malformed")
	errChecksum  = errors.New("the compressed block does not match its checksum")
)

// The pools hold all the memory that the codec uses, so the collector takes it back from an idle process.
var (
	encoders = sync.Pool{New: func() any { return new(encoder) }}
	decoders = sync.Pool{New: func() any { return new(decoder) }}
)

type encoder struct {
	buffers [2][BlockSize]byte
	planes  planeEncoder
	zstd    zstdEncoder
}

type decoder struct {
	buffers [2][BlockSize]byte
	planes  planeDecoder
	zstd    zstdDecoder
}

// Compressible guesses whether [Encode] would save 5% or more of data, which may be longer than a block.
// It reads a few kilobytes, spread over the whole. Below 256 bytes it sees only repeats.
func Compressible(data []byte) bool {
	var s sample
	found := examine(s.take(data))
	return found.repetitive || found.bitsPerByte <= worthwhileBits
}

// Encode appends the encoding of block, which must have 1 to [BlockSize] bytes, to dst.
// It works out from the bytes what kind of elements they hold, and where those start.
//
// It may write to the len(block)+[MaxOverhead] bytes that follow dst, and reallocates only if dst has
// no capacity for them. If block changes meanwhile, the result decodes to a mix of old and new bytes.
func Encode(dst, block []byte) []byte {
	if len(block) == 0 || len(block) > BlockSize {
		panic(fmt.Sprintf("chunk: Encode was given %d bytes, but takes 1 to %d", len(block), BlockSize))
	}
	e := encoders.Get().(*encoder)
	defer encoders.Put(e)

	// Everything below may read a byte twice, and relies on finding it the same.
	private := e.buffers[0][:copy(e.buffers[0][:], block)]
	dst = slices.Grow(dst, len(private)+MaxOverhead)
	dst = binary.LittleEndian.AppendUint64(dst, xxh3.Hash(private))

	var s sample
	found := examine(s.take(private))
	if !found.suitsZstd() {
		return e.appendPlanes(dst, private, found.layout)
	}
	frame := e.zstd.encode(private)
	if expected := found.bitsPerByte / 8 * float64(len(private)); float64(len(frame)) >= expected {
		if planes := e.appendPlanes(dst, private, found.layout); len(planes) <= len(dst)+1+len(frame) {
			return planes
		}
	}
	return append(append(dst, methodZstd), frame...)
}

// Decode fills block, which must be as long as the original, from what [Encode] appended.
// The input need not be trusted. After an error, block holds nothing of use.
func Decode(block, encoded []byte) error {
	if len(block) == 0 || len(block) > BlockSize {
		return fmt.Errorf("a compressed block holds 1 to %d bytes, not %d", BlockSize, len(block))
	}
	if len(encoded) < headerSize || len(encoded) > len(block)+MaxOverhead {
		return errMalformed
	}
	d := decoders.Get().(*decoder)
	defer decoders.Put(d)
	return d.decodeChecked(block, encoded)
}

func (d *decoder) decodeChecked(block, encoded []byte) error {
	if err := d.decode(block, encoded[checksumSize], encoded[headerSize:]); err != nil {
		return err
	}
	if xxh3.Hash(block) != binary.LittleEndian.Uint64(encoded) {
		return errChecksum
	}
	return nil
}

func (d *decoder) decode(block []byte, method byte, body []byte) error {
	if method != methodZstd {
		return d.decodePlanes(block, layout(method), body)
	}
	// zstd reads back what it wrote, so it is kept away from memory that may be shared.
	private := d.buffers[0][:len(block)]
	if err := d.zstd.decode(private, body); err != nil {
		return err
	}
	copy(block, private)
	return nil
}
