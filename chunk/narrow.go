package chunk

import "math/bits"

// A narrow plane has nearly all its bytes among 16 consecutive values, as the exponents of weights do.
// Packing two in a byte halves the work of the Huffman coder, which is most of the work in both directions.
//
// It is the lowest of the 16 values, a count of outliers, the position and value of each, the bytes
// after the last whole step of markedBytes, and a dense plane of the packed bytes.
const (
	narrowRange = 16
	maxBase     = 256 - narrowRange
	outlierSize = lengthSize + 1

	// minNarrowPlane is the shortest plane that pays for the larger table of the packed bytes.
	minNarrowPlane = 32 << 10

	// A plane is narrow if at most one byte in outlierShare of its sample is an outlier, and it is
	// given up on if one in outlierLimit is. They cost 0.4% and 0.8% of the plane.
	outlierShare = 1024
	outlierLimit = 512
)

// narrow returns the start of the range that has most of the bytes, and whether it has enough.
func (h *histogram) narrow(total int) (base byte, ok bool) {
	var inside, most uint32
	for value, n := range h {
		inside += n
		if value >= narrowRange {
			inside -= h[value-narrowRange]
		}
		// A tie goes to the lowest range, since exponents thin out downwards.
		if inside > most {
			most, base = inside, byte(max(value-narrowRange+1, 0))
		}
	}
	return base, total-int(most) <= total/outlierShare
}

// appendNarrow fails if the plane has too many outliers.
func (e *planeEncoder) appendNarrow(dst, plane []byte, base byte) (_ []byte, ok bool) {
	marks := e.marks[:len(plane)/markedBytes]
	whole := len(marks) * markedBytes
	packed := e.packed[:whole/2]
	fastest.pack(packed, marks, plane[:whole], base)

	outliers := 0
	for _, word := range marks {
		outliers += bits.OnesCount64(word)
	}
	if outliers > len(plane)/outlierLimit {
		return nil, false
	}
	dst = appendLength(append(dst, planeNarrow, base), outliers)
	for i, word := range marks {
		for ; word != 0; word &= word - 1 {
			at := i*markedBytes + bits.TrailingZeros64(word)
			dst = append(appendLength(dst, at), plane[at])
		}
	}
	return e.appendDense(append(dst, plane[whole:]...), packed, anywhere), true
}

func (d *planeDecoder) readNarrow(plane, src []byte) (rest []byte, err error) {
	if len(src) == 0 || src[0] > maxBase {
		return nil, errMalformed
	}
	base, whole := src[0], len(plane)-len(plane)%markedBytes
	count, src, ok := cutLength(src[1:])
	if !ok || count*outlierSize+len(plane[whole:]) > len(src) {
		return nil, errMalformed
	}
	outliers, src := src[:count*outlierSize], src[count*outlierSize:]
	src = src[copy(plane[whole:], src):]
	packed, src, err := d.readDense(d.packed[:whole/2], src)
	if err != nil {
		return nil, err
	}
	fastest.unpack(plane[:whole], packed, base)
	for ; len(outliers) > 0; outliers = outliers[outlierSize:] {
		at, value, _ := cutLength(outliers)
		if at >= whole {
			return nil, errMalformed
		}
		plane[at] = value[0]
	}
	return src, nil
}
