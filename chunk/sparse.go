package chunk

import (
	"math"
	"math/bits"
)

// A sparse plane is a list of pairs: a number of zeros, and the byte that follows them. The rest is zero.
// A Huffman code spends a bit on every zero, and the time to write it; this spends neither.
const (
	// A plane is sparse if at most one byte in sparseShare of its sample is not zero.
	sparseShare = 8

	// maxPairs leaves room for a sample to be wrong by half.
	pairShare = sparseShare / 2
	maxPairs  = BlockSize / pairShare

	// A run of more than maxGap zeros is broken by pairs whose value is zero.
	maxGap = math.MaxUint8
)

func (h *histogram) sparse(total int) bool { return total-int(h[0]) <= total/sparseShare }

// pairs lists the bytes of a plane that are not zero, unless there are too many.
func (e *planeEncoder) pairs(plane []byte) (gaps, values []byte, ok bool) {
	nonzero := e.nonzero[:(len(plane)+markedBytes-1)/markedBytes]
	fastest.markNonzero(nonzero, plane)

	limit := len(plane) / pairShare
	gaps, values = e.gaps[:limit], e.values[:limit]
	count, next := 0, 0
	for i, marks := range nonzero {
		for ; marks != 0; count++ {
			if count >= limit {
				return nil, nil, false
			}
			at := i*markedBytes + bits.TrailingZeros64(marks)
			if at-next > maxGap {
				at = next + maxGap
			} else {
				marks &= marks - 1
			}
			gaps[count], values[count], next = byte(at-next), plane[at], at+1
		}
	}
	return gaps[:count], values[:count], true
}

func (d *planeDecoder) readSparse(plane, src []byte) (rest []byte, err error) {
	count, src, ok := cutLength(src)
	if !ok || count > len(plane)/pairShare {
		return nil, errMalformed
	}
	gaps, src, err := d.readDense(d.gaps[:count], src)
	if err != nil {
		return nil, err
	}
	values, src, err := d.readDense(d.values[:count], src)
	if err != nil {
		return nil, err
	}
	clear(plane)
	at := -1
	for i, gap := range gaps {
		if at += int(gap) + 1; at >= len(plane) {
			return nil, errMalformed
		}
		plane[at] = values[i]
	}
	return src, nil
}
