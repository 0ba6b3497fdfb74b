package transfer

import (
	"math/bits"
	"os"
)

const (
	// slotUnit is the granule of staging: small enough for thousands of small messages, and keeps the map short.
	slotUnit = 16 << 10
	// maxStaging bounds that map.
	maxStaging = 1 << 30
)

// staging hands out slots of a client's staging memory, lowest first, so that few pages are in use and they stay in cache.
type staging struct {
	memory []byte
	file   *os.File // may be nil
	taken  []uint64 // a bit per unit
	units  int
	free   int64
}

func newStaging(memory []byte) *staging {
	units := len(memory) / slotUnit
	return &staging{memory: memory, taken: make([]uint64, units/64+1), units: units, free: int64(units) * slotUnit}
}

func unitsFor(length int64) int { return int((length + slotUnit - 1) / slotUnit) }

func (s *staging) take(length int64) (at int64, ok bool) {
	need := unitsFor(length)
	for start, i := 0, 0; i < s.units; {
		word := s.taken[i/64] >> (i % 64)
		if word&1 != 0 {
			i += bits.TrailingZeros64(^word)
			start = i
			continue
		}
		i = min(i+min(bits.TrailingZeros64(word), 64-i%64), s.units)
		if i-start >= need {
			s.flip(start, need)
			s.free -= int64(need) * slotUnit
			return int64(start) * slotUnit, true
		}
	}
	return 0, false
}

func (s *staging) give(at, length int64) {
	s.flip(int(at/slotUnit), unitsFor(length))
	s.free += int64(unitsFor(length)) * slotUnit
}

func (s *staging) flip(start, units int) {
	for i := start; i < start+units; i++ {
		s.taken[i/64] ^= 1 << (i % 64)
	}
}
