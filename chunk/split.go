// Package chunk cuts a run of bytes into equal chunks, and compresses them without loss. It does no I/O.
//
// A [Plan] is two integers, so the two ends of a transfer agree on every
// boundary by exchanging a size and a count.
//
// [Encode] and [Decode] work on blocks of up to [BlockSize] bytes, each of which
// stands alone. They and [Compressible] are safe for concurrent use, and
// allocate nothing while they are in steady use.
package chunk

import "fmt"

const (
	// Align is the unit in which chunks are measured. It is one page, so a
	// boundary never falls inside an element or a cache line.
	Align = 4 << 10

	// MaxSize is the largest chunk there may be. Staging pools are sized to hold several.
	MaxSize = 8 << 20
)

// Limits bounds the size of chunks, in bytes.
type Limits struct{ Min, Max int64 }

// Validate reports why some sizes could not be split within l.
func (l Limits) Validate() error {
	switch {
	case l.Min < Align:
		return fmt.Errorf("the minimum chunk, %d bytes, is below %d", l.Min, Align)
	case l.Max > MaxSize:
		return fmt.Errorf("the maximum chunk, %d bytes, is above %d", l.Max, MaxSize)
	case l.Min > l.Max || l.aligned().Max < 2*l.aligned().Min:
		return fmt.Errorf("the maximum chunk, %d bytes, must be at least twice the minimum, %d bytes, in whole units of %d",
			l.Max, l.Min, Align)
	}
	return nil
}

func (l Limits) aligned() Limits {
	return Limits{Min: ceilDiv(l.Min, Align) * Align, Max: l.Max / Align * Align}
}

// Plan divides Size bytes into Count chunks that differ by at most [Align].
type Plan struct{ Size, Count int64 }

// Split plans size bytes for the given number of links. No chunk is above the
// maximum, and none is below the minimum unless the whole is. Within that, the
// count is a multiple of links, so that equal links finish together.
// The limits must be valid.
func Split(size int64, links int, limits Limits) Plan {
	if size == 0 {
		return Plan{}
	}
	limits = limits.aligned()
	round := int64(max(links, 1))
	count := ceilDiv(ceilDiv(size, limits.Max), round) * round
	return Plan{Size: size, Count: max(1, min(count, size/limits.Min))}
}

// Valid reports whether a plan from elsewhere has only chunks of 1 to [MaxSize] bytes.
func (p Plan) Valid() bool {
	return p.Size >= 0 && p.Count >= ceilDiv(p.Size, MaxSize) && p.Count <= ceilDiv(p.Size, Align)
}

// Chunk returns the position of chunk i, for i in [0, Count).
func (p Plan) Chunk(i int64) (offset, length int64) {
	// The longer chunks come last, because the very last one also loses the unused part of its final unit.
	units := ceilDiv(p.Size, Align)
	each, short := units/p.Count, p.Count-units%p.Count
	offset = (i*each + max(0, i-short)) * Align
	if i >= short {
		each++
	}
	return offset, min(each*Align, p.Size-offset)
}

func ceilDiv(a, b int64) int64 { return a/b + min(a%b, 1) }
