package chunk

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"p2pd/internal/seeded"
)

// roundTrip returns the encoding of block, having checked that it decodes and that both directions stay in bounds.
func roundTrip(t rapid.TB, block []byte) []byte {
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
	t.Parallel()
	for _, kind := range kinds {
		t.Run(kind.name, func(t *testing.T) {
			data := kind.make(BlockSize)
			for phase := range kind.width {
				block := data[phase : len(data)-2*phase]
				encoded := roundTrip(t, block)
				ratio := float64(len(encoded)) / float64(len(block))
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

func TestEverySixteenBitPatternSurvivesEveryLayout(t *testing.T) {
	block := elements(2, func(_ *rand.Rand, i int) uint64 { return uint64(i) })(2<<16 + 3)
	roundTrip(t, block)
	e, d := new(encoder), new(decoder)
	for method := range 256 {
		if l := layout(method); l.valid() {
			encoded := e.appendPlanes(nil, e.buffers[0][:copy(e.buffers[0][:], block)], l)
			decoded := make([]byte, len(block))
			if err := d.decode(decoded, encoded[0], encoded[1:]); err != nil || !bytes.Equal(decoded, block) {
				t.Errorf("layout %#x changed the block: %v", method, err)
			}
		}
	}
}

func TestNaNPayloadsSurviveAmongWeights(t *testing.T) {
	for name, exponent := range map[string]uint64{"bfloat16": 0x7f80, "float16": 0x7c00, "float32": 0x7f8 << 20, "float64": 0x7ff << 52} {
		kind := kindNamed(name)
		block, r := kind.make(BlockSize), rand.New(rand.NewPCG(3, 4))
		for at := 0; at < len(block); at += 61 * kind.width {
			copy(block[at:][:kind.width], binary.LittleEndian.AppendUint64(nil, r.Uint64()|exponent))
		}
		if encoded := roundTrip(t, block); len(encoded) >= len(block) {
			t.Errorf("%s with some NaNs was not compressed", name)
		}
	}
}

func TestAValueThatTheSampleMissesStillGetsACode(t *testing.T) {
	block := bfloat16Weights(BlockSize)
	before := len(roundTrip(t, block))
	for _, at := range []int{0, BlockSize / 3 &^ 1, BlockSize - 2} {
		changed := slices.Clone(block)
		binary.LittleEndian.PutUint16(changed[at:], uint16(asBfloat16(1e30)))
		if after := len(roundTrip(t, changed)); after > before+before/1000 {
			t.Errorf("an outlier at %d grew the block from %d bytes to %d", at, before, after)
		}
	}
}

func TestBlocksThatMisleadTheSampleSurvive(t *testing.T) {
	t.Parallel()
	// Sampling the numbers of the windows shows which ones are read.
	numbered := elements(2, func(_ *rand.Rand, i int) uint64 { return uint64(2 * i / windowSize) })(BlockSize)
	chosen := new(sample).take(numbered)
	random := noise(BlockSize)
	for _, kind := range kinds {
		block, decoy := slices.Clone(random), kind.make(sampleSize)
		for at := 0; at < sampleSize; at += windowSize {
			copy(block[int(binary.LittleEndian.Uint16(chosen[at:]))*windowSize:], decoy[at:][:windowSize])
		}
		roundTrip(t, block)
	}
}

func TestAnyMixOfKindsAtAnyLengthSurvives(t *testing.T) {
	t.Parallel()
	const most = 40 << 10
	var sources [][]byte
	for _, kind := range kinds {
		sources = append(sources, kind.make(most))
		for _, size := range []int{1, 2, 3, maxWidth + 1, minCodedPlane - 1, minCodedPlane, minCodedPlane + 1, sampleSize + 1} {
			roundTrip(t, sources[len(sources)-1][:size])
		}
	}
	seeded.Check(t, func(t *rapid.T) {
		var block []byte
		for range rapid.IntRange(1, 4).Draw(t, "tensors") {
			source := sources[rapid.IntRange(0, len(kinds)-1).Draw(t, "kind")]
			start := rapid.IntRange(0, maxWidth).Draw(t, "start")
			block = append(block, source[start:rapid.IntRange(start+1, most).Draw(t, "end")]...)
		}
		roundTrip(t, block)
	})
}

func TestEncodeGrowsADestinationWithNoRoom(t *testing.T) {
	block := bfloat16Weights(5000)
	if got := Encode([]byte("kept"), block); string(got) != "kept"+string(roundTrip(t, block)) {
		t.Error("the result depends on the capacity")
	}
}

func TestEncodePanicsOnALengthThatItDoesNotTake(t *testing.T) {
	for _, size := range []int{0, BlockSize + 1} {
		func() {
			defer func() {
				if message, _ := recover().(string); !strings.HasPrefix(message, "chunk:") {
					t.Errorf("%d bytes gave %q", size, message)
				}
			}()
			Encode(nil, make([]byte, size))
		}()
	}
}

func TestCallsAtTheSameTimeDoNotDisturbEachOther(t *testing.T) {
	var calls sync.WaitGroup
	for _, kind := range kinds {
		calls.Go(func() {
			block, decoded := kind.make(20<<10), make([]byte, 20<<10)
			for range 5 {
				if err := Decode(decoded, Encode(nil, block)); err != nil || !bytes.Equal(decoded, block) {
					t.Errorf("%s did not come back: %v", kind.name, err)
				}
			}
		})
	}
	calls.Wait()
}

func FuzzRoundTrip(f *testing.F) {
	for _, kind := range kinds {
		f.Add(kind.make(1100), uint8(0))
	}
	// Copies that differ reach the paths for long blocks from a short input.
	f.Fuzz(func(t *testing.T, data []byte, copies uint8) {
		block := slices.Clone(data)
		for i := range int(copies) {
			block = append(block, data[min(i, len(data)):]...)
		}
		if len(block) > 0 {
			Compressible(block)
			roundTrip(t, block[:min(len(block), BlockSize)])
		}
	})
}
