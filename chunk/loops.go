package chunk

import (
	"encoding/binary"
	"math/bits"
)

const (
	// markedBytes is the number of bytes that one word of marks describes.
	markedBytes = 64

	// groupSize is the number of codes that always fit in a word, beside the seven bits that a flush may leave.
	groupSize = 5
)

// portable has the inner loops for any processor. They define what the assembly versions do.
type portable struct{}

const (
	evenBytes  = 0x00ff00ff00ff00ff
	evenWords  = 0x0000ffff0000ffff
	everyByte  = 0x0101010101010101
	lowNibbles = 0x0f * everyByte
	lowSevens  = 0x7f * everyByte
	topsToByte = 0x0002040810204081 // a multiplier that gathers the top bits of all bytes in the top byte
)

// split turns each 16-bit word of src left by rotation, 0 or 1, and stores its two bytes apart.
func (portable) split(low, high, src []byte, rotation int) {
	for ; len(src) >= 16; low, high, src = low[8:], high[8:], src[16:] {
		a, b := binary.LittleEndian.Uint64(src), binary.LittleEndian.Uint64(src[8:])
		l, h := packEven(a)|packEven(b)<<32, packEven(a>>8)|packEven(b>>8)<<32
		if rotation != 0 {
			l, h = l&lowSevens<<1|h>>7&everyByte, h&lowSevens<<1|l>>7&everyByte
		}
		binary.LittleEndian.PutUint64(low, l)
		binary.LittleEndian.PutUint64(high, h)
	}
	for i := range low {
		word := bits.RotateLeft16(binary.LittleEndian.Uint16(src[2*i:]), rotation)
		low[i], high[i] = byte(word), byte(word>>8)
	}
}

// merge undoes split.
func (portable) merge(dst, low, high []byte, rotation int) {
	for ; len(dst) >= 16; low, high, dst = low[8:], high[8:], dst[16:] {
		l, h := binary.LittleEndian.Uint64(low), binary.LittleEndian.Uint64(high)
		if rotation != 0 {
			l, h = l>>1&lowSevens|h&everyByte<<7, h>>1&lowSevens|l&everyByte<<7
		}
		binary.LittleEndian.PutUint64(dst, spreadEven(uint32(l))|spreadEven(uint32(h))<<8)
		binary.LittleEndian.PutUint64(dst[8:], spreadEven(uint32(l>>32))|spreadEven(uint32(h>>32))<<8)
	}
	for i := range low {
		binary.LittleEndian.PutUint16(dst[2*i:], bits.RotateLeft16(uint16(low[i])|uint16(high[i])<<8, -rotation))
	}
}

func packEven(x uint64) uint64 {
	x &= evenBytes
	x = (x | x>>8) & evenWords
	return uint64(uint32(x | x>>16))
}

func spreadEven(four uint32) uint64 {
	x := uint64(four)
	x = (x | x<<16) & evenWords
	return (x | x<<8) & evenBytes
}

// markNonzero sets one bit of marks for each byte of src that is not zero, and clears the others.
func (portable) markNonzero(marks []uint64, src []byte) {
	for i := range marks {
		var word uint64
		done := 0
		for ; done < markedBytes && len(src) >= 8; done, src = done+8, src[8:] {
			word |= nonzeroBytes(binary.LittleEndian.Uint64(src)) << (done & 63)
		}
		for ; done < markedBytes && len(src) > 0; done, src = done+1, src[1:] {
			word |= uint64(min(src[0], 1)) << done
		}
		marks[i] = word
	}
}

// nonzeroBytes has a bit for each byte of x.
func nonzeroBytes(x uint64) uint64 {
	return ((x&lowSevens + lowSevens | x) &^ lowSevens) * topsToByte >> 56
}

// pack subtracts base from each byte of src, stores the low four bits, the first of each two
// lowest, and marks the bytes that have more. src has markedBytes for each word of marks.
func (portable) pack(packed []byte, marks []uint64, src []byte, base byte) {
	bases := uint64(base) * everyByte
	for i := range marks {
		from, to := (*[markedBytes]byte)(src[i*markedBytes:]), (*[markedBytes / 2]byte)(packed[i*markedBytes/2:])
		var word uint64
		for j := range markedBytes / 8 {
			// The top bits are subtracted apart, so that no byte borrows from the next.
			x := binary.LittleEndian.Uint64(from[8*j:])
			x = ((x | ^uint64(lowSevens)) - bases&lowSevens) ^ (x^^bases)&^lowSevens
			if x&^lowNibbles != 0 {
				word |= nonzeroBytes(x&^lowNibbles) << (8 * j)
				x &= lowNibbles
			}
			binary.LittleEndian.PutUint32(to[4*j:], uint32(packEven(x|x>>4)))
		}
		marks[i] = word
	}
}

// unpack undoes pack for the bytes that it did not mark. base is at most maxBase.
func (portable) unpack(dst, packed []byte, base byte) {
	for ; len(dst) >= 8 && len(packed) >= 4; dst, packed = dst[8:], packed[4:] {
		x := spreadEven(binary.LittleEndian.Uint32(packed))
		binary.LittleEndian.PutUint64(dst, (x|x<<4)&lowNibbles+uint64(base)*everyByte)
	}
}

// writeGroups adds the codes of src, whose length is a multiple of groupSize, last first.
// dst must have room for the longest codes and one word more.
func (portable) writeGroups(stream *bitStream, dst, src []byte, codes *codebook) {
	s := *stream
	for end := len(src); end >= groupSize; end -= groupSize {
		group := src[end-groupSize : end : end]
		s = s.add(codes[group[4]]).add(codes[group[3]]).add(codes[group[2]]).add(codes[group[1]])
		s = s.addLast(codes[group[0]]).flush(dst)
	}
	*stream = s
}

// A bitStream gathers the entries of a codebook. It is passed by value so that it stays in registers.
type bitStream struct {
	pending uint64 // the newest code is at the top
	tally   uint64 // a sum of entries: the low byte is the number of pending bits
	size    int    // whole bytes written
}

// add leaves the entry's length in the lowest bits of pending, which only the last code of a group can need.
func (s bitStream) add(entry uint64) bitStream {
	return bitStream{s.pending>>(entry&63) | entry, s.tally + entry, s.size}
}

func (s bitStream) addLast(entry uint64) bitStream {
	return bitStream{s.pending>>(entry&63) | entry&^codeLengthMask, s.tally + entry, s.size}
}

// flush stores all pending bits, and keeps pending those that do not fill a byte.
func (s bitStream) flush(dst []byte) bitStream {
	binary.LittleEndian.PutUint64(dst[s.size:], s.pending>>(-s.tally&63))
	return bitStream{s.pending, s.tally &^ (codeLengthMask - 7), s.size + int(uint8(s.tally)/8)}
}
