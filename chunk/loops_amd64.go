package chunk

import "golang.org/x/sys/cpu"

// vectorSize is the number of bytes of each plane that the AVX2 loops take at a time.
const vectorSize = 32

// accelerated lets assembly do the whole vectors, and the portable loops do the rest.
// It is no interface, because arguments to one would be allocated on the heap.
type accelerated struct{ usable bool }

var fastest = accelerated{usable: cpu.X86.HasAVX2 && cpu.X86.HasBMI2}

// whole returns how many of n bytes are for a loop that takes step at a time.
func (a accelerated) whole(n, step int) int {
	if !a.usable {
		return 0
	}
	return n - n%step
}

func (a accelerated) split(low, high, src []byte, rotation int) {
	n := a.whole(len(low), vectorSize)
	if n > 0 {
		splitAVX2(low[:n], high[:n], src[:2*n], rotation)
	}
	portable{}.split(low[n:], high[n:], src[2*n:], rotation)
}

func (a accelerated) merge(dst, low, high []byte, rotation int) {
	n := a.whole(len(low), vectorSize)
	if n > 0 {
		mergeAVX2(dst[:2*n], low[:n], high[:n], rotation)
	}
	portable{}.merge(dst[2*n:], low[n:], high[n:], rotation)
}

func (a accelerated) markNonzero(marks []uint64, src []byte) {
	n := a.whole(len(src), markedBytes)
	if n > 0 {
		markNonzeroAVX2(marks[:n/markedBytes], src[:n])
	}
	portable{}.markNonzero(marks[n/markedBytes:], src[n:])
}

func (a accelerated) pack(packed []byte, marks []uint64, src []byte, base byte) {
	if n := len(marks) * markedBytes; a.usable && n > 0 {
		packAVX2(packed[:n/2], marks, src[:n], base)
		return
	}
	portable{}.pack(packed, marks, src, base)
}

func (a accelerated) unpack(dst, packed []byte, base byte) {
	n := a.whole(len(packed), vectorSize)
	if n > 0 {
		unpackAVX2(dst[:2*n], packed[:n], base)
	}
	portable{}.unpack(dst[2*n:], packed[n:], base)
}

func (a accelerated) writeGroups(stream *bitStream, dst, src []byte, codes *codebook) {
	if !a.usable || len(src) == 0 {
		portable{}.writeGroups(stream, dst, src, codes)
		return
	}
	_ = dst[stream.size+len(src)*maxCodeBits/8+8] // the assembly checks no bounds
	writeGroupsBMI2(stream, dst, src, codes)
}

//go:noescape
func splitAVX2(low, high, src []byte, rotation int)

//go:noescape
func mergeAVX2(dst, low, high []byte, rotation int)

//go:noescape
func markNonzeroAVX2(marks []uint64, src []byte)

//go:noescape
func packAVX2(packed []byte, marks []uint64, src []byte, base byte)

//go:noescape
func unpackAVX2(dst, packed []byte, base byte)

//go:noescape
func writeGroupsBMI2(stream *bitStream, dst, src []byte, codes *codebook)
