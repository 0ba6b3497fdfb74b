package chunk

import (
	"math/rand/v2"
	"testing"
)

func TestNoiseOfAnyLengthIsNotCompressible(t *testing.T) {
	t.Parallel()
	data := noise(MaxSize)
	for size := MaxSize; size >= 0; size -= 1 + size/32 {
		if Compressible(data[MaxSize-size:]) {
			t.Errorf("%d random bytes look compressible", size)
		}
	}
}

func TestCompressibleDrawsTheLineNearFivePercent(t *testing.T) {
	// 230 values save 2%, and 170 save 7%.
	for values, want := range map[uint64]bool{230: false, 170: true} {
		data := dense(1, func(r *rand.Rand) uint64 { return r.Uint64N(values) })(BlockSize)
		if got := Compressible(data); got != want {
			t.Errorf("for bytes with %d values it says %v", values, got)
		}
	}
}

func TestTheSampleReachesEveryRowAndColumn(t *testing.T) {
	const size = 1 << 20
	random := noise(size)
	for _, row := range []int{size, size / windowCount, 1024} {
		for quarter := range 4 {
			data := append([]byte(nil), random...)
			for at := 0; at < size; at += row {
				clear(data[at+quarter*row/4:][:row/4])
			}
			if !Compressible(data) {
				t.Errorf("it missed zeros in quarter %d of every %d bytes", quarter, row)
			}
		}
	}
}
