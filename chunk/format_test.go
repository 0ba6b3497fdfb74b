package chunk

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/zeebo/xxh3"
)

type stored struct {
	name    string
	size    int
	encoded []byte
}

func storedBlocks(t testing.TB) (blocks []stored) {
	t.Helper()
	file, err := os.ReadFile("testdata/blocks.txt")
	if err != nil {
		t.Fatal(err)
	}
	for _, paragraph := range strings.Split(string(file), "\n\n")[1:] {
		words := strings.Fields(paragraph)
		size, sizeErr := strconv.Atoi(words[1])
		encoded, hexErr := hex.DecodeString(strings.Join(words[2:], ""))
		if err := errors.Join(sizeErr, hexErr); err != nil {
			t.Fatal(err)
		}
		blocks = append(blocks, stored{words[0], size, encoded})
	}
	return blocks
}

// The checksum in each block vouches for what it decodes to.
func TestBlocksFromEarlierVersionsStillDecode(t *testing.T) {
	for _, b := range storedBlocks(t) {
		if err := Decode(make([]byte, b.size), b.encoded); err != nil {
			t.Errorf("%s: %v", b.name, err)
		}
	}
}

func TestAWrongLengthOnEitherSideIsAnError(t *testing.T) {
	for _, b := range storedBlocks(t) {
		block := make([]byte, b.size)
		for n := range b.encoded {
			if Decode(block, b.encoded[:n:n]) == nil {
				t.Errorf("%s decodes from its first %d bytes", b.name, n)
			}
		}
		if Decode(block, append(b.encoded, 0)) == nil {
			t.Errorf("%s decodes with a byte added", b.name)
		}
		for _, size := range []int{0, 1, b.size - 1, b.size + 1, b.size + maxWidth, BlockSize, BlockSize + 1} {
			if Decode(make([]byte, size), b.encoded) == nil {
				t.Errorf("%s decodes to %d bytes", b.name, size)
			}
		}
	}
}

// A few bits mean nothing, such as the unused one in a zstd frame's header, and a checksum of the original cannot see those.
func TestAFlippedBitNeverGivesOtherBytes(t *testing.T) {
	t.Parallel()
	for _, b := range storedBlocks(t) {
		want, got := make([]byte, b.size), make([]byte, b.size)
		if err := Decode(want, b.encoded); err != nil {
			t.Fatal(err)
		}
		d := new(decoder) // the pool would make many under the race detector
		for bit := range 8 * len(b.encoded) {
			b.encoded[bit/8] ^= 1 << (bit % 8)
			if d.decodeChecked(got, b.encoded) == nil && (bit < 8*checksumSize || !bytes.Equal(got, want)) {
				t.Errorf("%s decodes with bit %d flipped", b.name, bit)
			}
			b.encoded[bit/8] ^= 1 << (bit % 8)
		}
	}
}

// withHeader returns an encoded block that claims to hold original.
func withHeader(original []byte, method byte, body ...byte) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, xxh3.Hash(original)), []byte{method}, body)
}

func TestZstdFramesLargerThanTheBlockAreRefusedCheaply(t *testing.T) {
	const (
		magic    = "\x28\xb5\x2f\xfd"
		zeros    = "\x02\x00\x10\x00" // 128 KiB of them
		lastZero = "\x0b\x00\x00\x00"
	)
	gibibyte := strings.Repeat(zeros, 8<<10) + lastZero
	block := make([]byte, BlockSize)
	exact := new(zstdEncoder).encode(block)
	d := new(decoder)
	if err := d.decodeChecked(block, withHeader(block, methodZstd, exact...)); err != nil {
		t.Fatal(err)
	}
	for name, frame := range map[string]string{
		"a declared size":    magic + "\x80\x40\x01\x00\x00\x40" + gibibyte,
		"no declared size":   magic + "\x00\x40" + gibibyte,
		"one byte too many":  magic + "\x00\x40" + zeros + zeros + lastZero,
		"a very long window": magic + "\x00\xa0" + gibibyte,
		"many frames":        strings.Repeat(string(exact), 1000),
	} {
		encoded := withHeader(make([]byte, BlockSize), methodZstd, []byte(frame)...)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		err := d.decodeChecked(block, encoded)
		runtime.ReadMemStats(&after)
		if !errors.Is(err, zstd.ErrDecoderSizeExceeded) && !errors.Is(err, zstd.ErrWindowSizeExceeded) {
			t.Errorf("%s: %v", name, err)
		}
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > BlockSize {
			t.Errorf("%s: %d bytes were allocated", name, allocated)
		}
	}
}

func TestPlanesThatBreakTheRulesAreMalformed(t *testing.T) {
	block, tail := make([]byte, 100), make([]byte, 100-markedBytes)
	for name, body := range map[string][]byte{
		"an unknown width":       {3, 0, planeConstant, 0, planeConstant, 0, planeConstant, 0},
		"an unknown flag":        {0x42, planeConstant, 0, planeConstant, 0},
		"rotated single bytes":   {byte(1 | rotated), planeConstant, 0},
		"an unknown plane":       {1, planeNarrow + 1, 0},
		"too many pairs":         {1, planeSparse, 26, 0, 0, planeConstant, 0, planeConstant, 0},
		"a gap past the end":     {1, planeSparse, 1, 0, 0, planeRaw, 100, planeRaw, 0},
		"sparse within sparse":   {1, planeSparse, 1, 0, 0, planeSparse, 0, 0, 0, planeRaw, planeRaw, planeRaw, 0},
		"a base too high":        slices.Concat([]byte{1, planeNarrow, maxBase + 1, 0, 0, 0}, tail, []byte{planeConstant, 0}),
		"an outlier in the tail": slices.Concat([]byte{1, planeNarrow, 0, 1, 0, 0, markedBytes, 0, 0, 0}, tail, []byte{planeConstant, 0}),
		"a length past the end":  {1, planeHuffman, 0xff, 0xff, 0xff, 0},
	} {
		if err := Decode(block, withHeader(make([]byte, len(block)), body[0], body[1:]...)); !errors.Is(err, errMalformed) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, b := range storedBlocks(f) {
		f.Add(b.encoded, uint32(b.size))
	}
	f.Fuzz(func(t *testing.T, encoded []byte, size uint32) {
		const fence = "fence"
		size %= BlockSize + 2
		buffer := fenced(fence, int(size))
		block := buffer[len(fence):][:size]
		if Decode(block, encoded) == nil {
			roundTrip(t, block)
		}
		if !intact(buffer, fence) {
			t.Fatal("it wrote outside the block")
		}
	})
}
