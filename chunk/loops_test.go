package chunk

import (
	"bytes"
	"math/bits"
	"slices"
	"testing"
)

// longestLoop covers several vectors, and every remainder.
const longestLoop = 200

func TestSplitAndMergeMatchTheirDefinition(t *testing.T) {
	type loops interface {
		split(low, high, src []byte, rotation int)
		merge(dst, low, high []byte, rotation int)
	}
	for _, l := range []loops{portable{}, fastest} {
		for n := range longestLoop {
			for rotation := range 2 {
				src, want := noise(2*n + 1)[1:], make([]byte, 2*n)
				for i := range n {
					word := bits.RotateLeft16(uint16(src[2*i])|uint16(src[2*i+1])<<8, rotation)
					want[i], want[n+i] = byte(word), byte(word>>8)
				}
				planes, merged := make([]byte, 2*n), make([]byte, 2*n)
				l.split(planes[:n], planes[n:], src, rotation)
				l.merge(merged, want[:n], want[n:], rotation)
				if !bytes.Equal(planes, want) || !bytes.Equal(merged, src) {
					t.Fatalf("%T is wrong for %d words turned by %d", l, n, rotation)
				}
			}
		}
	}
}

func TestMarksMatchTheirDefinition(t *testing.T) {
	data := make([]byte, 3*256)
	for value := range 256 {
		data[3*value], data[3*value+1] = byte(value), byte(value)
	}
	for _, mark := range []func([]uint64, []byte){portable{}.markNonzero, fastest.markNonzero} {
		for n := range len(data) + 1 {
			want := make([]uint64, (n+markedBytes-1)/markedBytes)
			for i, b := range data[:n] {
				want[i/markedBytes] |= uint64(min(b, 1)) << (i % markedBytes)
			}
			got := slices.Repeat([]uint64{1<<64 - 1}, len(want))
			if mark(got, data[:n]); !slices.Equal(got, want) {
				t.Fatalf("%d bytes are marked %x, not %x", n, got, want)
			}
		}
	}
}

func TestPackAndUnpackMatchTheirDefinition(t *testing.T) {
	type loops interface {
		pack(packed []byte, marks []uint64, src []byte, base byte)
		unpack(dst, packed []byte, base byte)
	}
	for _, l := range []loops{portable{}, fastest} {
		for base := range byte(maxBase + 1) {
			src := noise(int(base%32) * markedBytes)
			packed, marks, unpacked := make([]byte, len(src)/2), make([]uint64, len(src)/markedBytes), make([]byte, len(src))
			l.pack(packed, marks, src, base)
			l.unpack(unpacked, packed, base)
			for i, b := range src {
				nibble, marked := packed[i/2]>>(i%2*4)%narrowRange, marks[i/markedBytes]>>(i%markedBytes)&1 != 0
				if nibble != (b-base)%narrowRange || marked != (b-base >= narrowRange) || unpacked[i] != base+nibble {
					t.Fatalf("%T is wrong for %d over the base %d, at %d", l, b, base, i)
				}
			}
		}
	}
}

func TestCodesAreWrittenAsBitByBit(t *testing.T) {
	// Mostly the longest codes, which fill the word.
	var codes codebook
	for value := range codes {
		length := min(1+value/4, maxCodeBits)
		codes[value] = uint64(value*37)<<(64-length) | uint64(length)
	}
	for _, write := range []func(*bitStream, []byte, []byte, *codebook){portable{}.writeGroups, fastest.writeGroups} {
		for groups := range longestLoop {
			src := noise(groups * groupSize)
			want, count := make([]byte, 2*len(src)+16), 0
			for _, b := range slices.Backward(src) {
				for bit := 64 - codes[b]&codeLengthMask; bit < 64; bit++ {
					want[count/8] |= byte(codes[b]>>bit&1) << (count % 8)
					count++
				}
			}
			var s bitStream
			got := make([]byte, len(want))
			if write(&s, got, src, &codes); !bytes.Equal(got, want) || 8*s.size+int(s.tally&codeLengthMask) != count {
				t.Fatalf("%d groups are written as %x, not %x", groups, got, want)
			}
		}
	}
}
