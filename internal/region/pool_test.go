package region

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"p2pd/internal/seeded"
)

func TestAPoolGivesTheLowestFreeSlotThatFits(t *testing.T) {
	memory := make([]byte, 200*slotUnit)
	seeded.Check(t, func(t *rapid.T) {
		s, taken := newPool(memory), make([]bool, 200)
		var slots [][2]int64
		mark := func(at, length int64, v bool) { copy(taken[at/slotUnit:], slices.Repeat([]bool{v}, unitsFor(length))) }
		for range 100 {
			if len(slots) > 0 && rapid.Bool().Draw(t, "give") {
				i := rapid.IntRange(0, len(slots)-1).Draw(t, "slot")
				s.Give(slots[i][0], slots[i][1])
				mark(slots[i][0], slots[i][1], false)
				slots = slices.Delete(slots, i, i+1)
			}
			length, want := rapid.Int64Range(1, 80*slotUnit).Draw(t, "length"), int64(-1)
			align := rapid.SampledFrom([]int64{1, length}).Draw(t, "align")
			for start := len(taken) - unitsFor(length); start >= 0; start-- {
				if start%unitsFor(align) == 0 && !slices.Contains(taken[start:][:unitsFor(length)], true) {
					want = int64(start) * slotUnit
				}
			}
			at, ok := s.Take(length, align)
			if ok != (want >= 0) || ok && at != want {
				t.Fatalf("got %d, %v; want %d", at, ok, want)
			}
			if ok {
				mark(at, length, true)
				slots = append(slots, [2]int64{at, length})
			}
		}
	})
}
