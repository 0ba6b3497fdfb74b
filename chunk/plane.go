package chunk

import "bytes"

// An encoded plane starts with one of these. Its decoded length is known from outside.
// The first three are the dense kinds, of which the others are built.
const (
	planeRaw      = iota // the bytes
	planeConstant        // the byte that they all equal
	planeHuffman         // a length, then that many bytes: a huff0 table and four streams
	planeSparse          // see sparse.go
	planeNarrow          // see narrow.go
)

const (
	// lengthSize is the size of a length or a count.
	lengthSize = 3

	// minCodedPlane is the shortest plane that is Huffman-coded or sparse. Below it the table costs too much.
	minCodedPlane = 64

	// rawBits is the entropy above which a plane stays raw. Coding the mantissas of weights would
	// halve the speed to save less than 1%.
	rawBits = 7.75
)

type planeEncoder struct {
	huffman      huffmanEncoder
	marks        [BlockSize / markedBytes]uint64
	gaps, values [maxPairs]byte
	packed       [BlockSize / 2]byte
}

type planeDecoder struct {
	huffman      huffmanDecoder
	gaps, values [maxPairs]byte
	packed       [BlockSize / 2]byte
}

// append adds at most one byte more than the plane has, and writes no further.
func (e *planeEncoder) append(dst, plane []byte) []byte {
	if len(plane) < minCodedPlane || constant(plane) {
		return e.appendDense(dst, plane, nearby)
	}
	var counts histogram
	sampled := counts.sample(plane)
	if counts.sparse(sampled) {
		if out, ok := e.appendSparse(dst, plane); ok {
			return out
		}
	}
	if base, narrow := counts.narrow(sampled); narrow && len(plane) >= minNarrowPlane {
		if out, ok := e.appendNarrow(dst, plane, base); ok {
			return out
		}
	}
	return e.appendHuffmanOrRaw(dst, plane, &counts, nearby)
}

func (e *planeEncoder) appendDense(dst, plane []byte, unseen reach) []byte {
	if constant(plane) {
		return append(dst, planeConstant, plane[0])
	}
	var counts histogram
	counts.sample(plane)
	return e.appendHuffmanOrRaw(dst, plane, &counts, unseen)
}

func (e *planeEncoder) appendHuffmanOrRaw(dst, plane []byte, sampled *histogram, unseen reach) []byte {
	if len(plane) >= minCodedPlane && sampled.entropy() <= rawBits {
		if coded, ok := e.huffman.encode(plane, sampled, unseen); ok && lengthSize+len(coded) < len(plane) {
			return append(appendLength(append(dst, planeHuffman), len(coded)), coded...)
		}
	}
	return append(append(dst, planeRaw), plane...)
}

func constant(plane []byte) bool {
	return len(plane) > 1 && bytes.Equal(plane[1:], plane[:len(plane)-1])
}

// read decodes a plane as long as room from the start of src. The plane is room, or a part of src if it is raw.
func (d *planeDecoder) read(room, src []byte) (plane, rest []byte, err error) {
	switch {
	case len(src) > 0 && src[0] == planeSparse:
		rest, err = d.readSparse(room, src[1:])
	case len(src) > 0 && src[0] == planeNarrow:
		rest, err = d.readNarrow(room, src[1:])
	default:
		return d.readDense(room, src)
	}
	return room, rest, err
}

func (d *planeDecoder) readDense(room, src []byte) (plane, rest []byte, err error) {
	if len(src) == 0 {
		return nil, nil, errMalformed
	}
	switch kind, src := src[0], src[1:]; {
	case kind == planeRaw && len(src) >= len(room):
		return src[:len(room)], src[len(room):], nil
	case kind == planeConstant && len(src) > 0:
		fill(room, src[0])
		return room, src[1:], nil
	case kind == planeHuffman && len(room) >= minCodedPlane:
		if length, src, ok := cutLength(src); ok && length <= len(src) {
			return room, src[length:], d.huffman.decode(room, src[:length])
		}
	}
	return nil, nil, errMalformed
}

func fill(plane []byte, value byte) {
	if value == 0 || len(plane) == 0 {
		clear(plane)
		return
	}
	plane[0] = value
	for done := 1; done < len(plane); done *= 2 {
		copy(plane[done:], plane[:done])
	}
}

func appendLength(dst []byte, n int) []byte { return append(dst, byte(n), byte(n>>8), byte(n>>16)) }

func cutLength(src []byte) (n int, rest []byte, ok bool) {
	if len(src) < lengthSize {
		return 0, nil, false
	}
	return int(src[0]) | int(src[1])<<8 | int(src[2])<<16, src[lengthSize:], true
}
