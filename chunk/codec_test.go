package chunk

import (
	"bytes"
	"testing"
)

// roundTrip returns the encoding of block, having checked that it decodes and that both directions stay in bounds.
func roundTrip(t interface {
	Helper()
	Fatalf(string, ...any)
}, block []byte) []byte {
	t.Helper()
	const fence = "fence"
	room := len(block) + MaxOverhead
	buffer := fenced(fence, room)
	out := Encode(buffer[:len(fence)], block)
	if &out[0] != &buffer[0] || len(out) > len(fence)+room || !intact(buffer, fence) {
		t.Fatalf("encoding %d bytes as %d went outside its room", len(block), len(out)-len(fence))
	}
	encoded := out[len(fence):]

	buffer = fenced(fence, len(block))
	decoded := buffer[len(fence):][:len(block)]
	if err := Decode(decoded, encoded); err != nil || !bytes.Equal(decoded, block) || !intact(buffer, fence) {
		t.Fatalf("%d bytes with method %#x did not come back as they were: %v", len(block), encoded[checksumSize], err)
	}
	return encoded
}

func fenced(fence string, size int) []byte {
	return bytes.Join([][]byte{[]byte(fence), bytes.Repeat([]byte{0xa5}, size), []byte(fence)}, nil)
}

func intact(buffer []byte, fence string) bool {
	return bytes.HasPrefix(buffer, []byte(fence)) && bytes.HasSuffix(buffer, []byte(fence))
}

func TestEachKindReachesItsRatioWhereverItsElementsStart(t *testing.T) {
	for _, kind := range kinds {
		t.Run(kind.name, func(t *testing.T) {
			data := kind.make(BlockSize)
			for phase := range kind.width {
				block := data[phase : len(data)-2*phase]
				encoded := roundTrip(t, block)
				ratio := float64(len(encoded)) / float64(len(block))
				t.Logf("from byte %d: method %#x, %.4f", phase, encoded[checksumSize], ratio)
				if ratio > kind.ratio {
					t.Errorf("from byte %d the ratio is %.4f, above %v", phase, ratio, kind.ratio)
				}
				if guess := Compressible(block); guess != (kind.ratio < 1) {
					t.Errorf("from byte %d Compressible says %v", phase, guess)
				}
			}
		})
	}
}
