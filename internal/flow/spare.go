package flow

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// minSpare is the smallest spare buffer. It also pays for the bookkeeping of a tiny chunk.
const minSpare = 256

// budget bounds spare buffers, in bytes. What it gives counts against its parent too.
type budget struct {
	limit  int64
	used   atomic.Int64
	parent *budget
}

// spare is a buffer of the daemon's own, for a chunk that a client's memory cannot hold just now.
type spare struct {
	memory []byte
	budget *budget
}

// spares has a pool for each power of two.
var spares [bits.UintSize]sync.Pool

func sizeClass(length int) int { return bits.Len(uint(max(length, minSpare) - 1)) }

// take returns nil if the budget is used up.
func (b *budget) take(length int) *spare {
	class := sizeClass(length)
	if !b.charge(1 << class) {
		return nil
	}
	s, _ := spares[class].Get().(*spare)
	if s == nil {
		s = &spare{memory: make([]byte, 1<<class)}
	}
	s.memory, s.budget = s.memory[:length], b
	return s
}

// charge reports false, and changes nothing, if that would pass a limit.
func (b *budget) charge(bytes int64) bool {
	fits := true
	for level := b; level != nil; level = level.parent {
		used := level.used.Add(bytes)
		fits = fits && used <= level.limit
	}
	if !fits {
		b.add(-bytes)
	}
	return fits
}

func (b *budget) add(bytes int64) {
	for level := b; level != nil; level = level.parent {
		level.used.Add(bytes)
	}
}

// moveTo charges the buffer to another budget, even one that is used up: its chunk may have been acknowledged.
func (s *spare) moveTo(b *budget) {
	size := int64(cap(s.memory))
	s.budget.add(-size)
	b.add(size)
	s.budget = b
}

func (s *spare) free() {
	s.budget.add(-int64(cap(s.memory)))
	s.budget = nil
	spares[sizeClass(cap(s.memory))].Put(s)
}
