package region

import (
	"math/bits"
	"os"
	"sync"
)

// slotUnit is the granule of a pool: one page.
const slotUnit = 4 << 10

// Pool hands out slots of a region, lowest first, so that few pages are in use and they stay in cache.
type Pool struct {
	Memory []byte
	// File, if set, is what Memory is mapped from, so that links can send from it with no copy.
	File *os.File
	// FileOffset is where Memory starts in File.
	FileOffset int64

	// mu guards what follows, since a work area passes from one group to the next.
	mu    sync.Mutex
	taken []uint64 // a bit per unit
	units int
	free  int64
}

func newPool(memory []byte) *Pool {
	units := len(memory) / slotUnit
	return &Pool{Memory: memory, taken: make([]uint64, units/64+1), units: units, free: int64(units) * slotUnit}
}

// Limit keeps slots within the first so many bytes, which are all that the client has allocated. Free still counts the rest.
func (p *Pool) Limit(bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.units = int(min(bytes, int64(len(p.Memory))) / slotUnit)
}

// Free returns the bytes that are not in any slot.
func (p *Pool) Free() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.free
}

func unitsFor(length int64) int { return int((length + slotUnit - 1) / slotUnit) }

// Take returns the offset of a new slot, which is a multiple of align. Both numbers are rounded up to whole units.
func (p *Pool) Take(length, align int64) (at int64, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	need, step := unitsFor(length), unitsFor(align)
	for start, i := 0, 0; i < p.units; {
		word := p.taken[i/64] >> (i % 64)
		if word&1 != 0 {
			i += bits.TrailingZeros64(^word)
			start = (i + step - 1) / step * step
			i = start
			continue
		}
		i = min(i+min(bits.TrailingZeros64(word), 64-i%64), p.units)
		if i-start >= need {
			p.flip(start, need)
			p.free -= int64(need) * slotUnit
			return int64(start) * slotUnit, true
		}
	}
	return 0, false
}

// Give frees a slot.
func (p *Pool) Give(at, length int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.flip(int(at/slotUnit), unitsFor(length))
	p.free += int64(unitsFor(length)) * slotUnit
}

func (p *Pool) flip(start, units int) {
	for units > 0 {
		n := min(units, 64-start%64)
		p.taken[start/64] ^= (1<<n - 1) << (start % 64)
		start, units = start+n, units-n
	}
}
