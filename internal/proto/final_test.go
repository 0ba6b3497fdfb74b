package proto

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"p2pd/internal/seeded"
)

func TestRangesHoldExactlyTheBytesThatWereAdded(t *testing.T) {
	const size = 40
	seeded.Check(t, func(t *rapid.T) {
		var ranges Ranges
		added := make([]bool, size)
		draw := func() (offset, length int64) {
			offset = rapid.Int64Range(0, size-1).Draw(t, "offset")
			return offset, rapid.Int64Range(1, min(8, size-offset)).Draw(t, "length")
		}
		for range 12 {
			offset, length := draw()
			ranges = ranges.Add(offset, length)
			copy(added[offset:], slices.Repeat([]bool{true}, int(length)))

			offset, length = draw()
			if !ranges.Within(size) || ranges.Covers(offset, length) == slices.Contains(added[offset:][:length], false) {
				t.Fatalf("%v is wrong about %d bytes at %d", ranges, length, offset)
			}
		}
	})
}
