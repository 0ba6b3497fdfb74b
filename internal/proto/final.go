package proto

import (
	"slices"
	"sync/atomic"
	"unsafe"
)

// History is what earlier daemons did with a collective that a client posts.
type History uint8

// The histories.
const (
	// Fresh has not been begun.
	Fresh History = iota
	// Interrupted is a large one that a daemon had been given when it crashed.
	Interrupted
	// Completed has succeeded on this rank, and is not known to be stable. It is posted for the others, and its answer is ignored.
	Completed
)

// Ranges is a set of bytes, as the start and the end of each run of them, in order. Runs do not touch.
type Ranges []int64

// Add returns the set with length more bytes.
func (r Ranges) Add(offset, length int64) Ranges {
	// The edges that the new run touches go. An even count before one of its own edges means that it is outside all runs.
	first, _ := slices.BinarySearch(r, offset)
	last, _ := slices.BinarySearch(r, offset+length+1)
	edges := make([]int64, 0, 2)
	if first%2 == 0 {
		edges = append(edges, offset)
	}
	if last%2 == 0 {
		edges = append(edges, offset+length)
	}
	return slices.Replace(r, first, last, edges...)
}

// Covers reports whether the set has all of those bytes.
func (r Ranges) Covers(offset, length int64) bool {
	next, _ := slices.BinarySearch(r, offset+1)
	return next%2 == 1 && offset+length <= r[next]
}

// Within reports whether the set is well formed, and has no byte from size on.
func (r Ranges) Within(size int64) bool {
	last := int64(-1)
	for _, edge := range r {
		if edge <= last {
			return false
		}
		last = edge
	}
	return len(r)%2 == 0 && last <= size
}

const (
	// MarkSize is that of one mark, which is written in one store.
	MarkSize = 4
	// markPage is the unit of a mark's numbers. Pieces of a reduction and slots start at multiples of it.
	markPage = 4 << 10
	// A mark has its piece's length in the high half, and in the low one the number of its slot from 1, or 0.
	markShift = 16
)

// Marks is shared memory in which the daemon notes the final pieces of an output. It has a mark for each page, which
// is 0 unless a final piece starts there.
type Marks []byte

// MarksSize returns the size of the marks for an output.
func MarksSize(output int64) int64 { return pagesIn(output) * MarkSize }

func pagesIn(size int64) int64 { return (size + markPage - 1) / markPage }

func (m Marks) at(offset int64) *uint32 {
	return (*uint32)(unsafe.Pointer(&m[offset/markPage*MarkSize]))
}

// SetInSlot says that a piece is whole in a slot of the work area, and is about to be copied to the output.
func (m Marks) SetInSlot(offset, length, slot int64) {
	atomic.StoreUint32(m.at(offset), uint32(pagesIn(length)<<markShift|(slot/markPage+1)))
}

// SetDone says that a piece is whole in the output.
func (m Marks) SetDone(offset, length int64) {
	atomic.StoreUint32(m.at(offset), uint32(pagesIn(length)<<markShift))
}

// Recover finishes the copies that a daemon has left, and returns final with all the pieces that it has marked.
func (m Marks) Recover(final Ranges, output, work []byte) Ranges {
	size := int64(len(output))
	for offset := int64(0); offset < size; offset += markPage {
		mark := int64(atomic.LoadUint32(m.at(offset)))
		if mark == 0 {
			continue
		}
		length := min(mark>>markShift*markPage, size-offset)
		slot := mark & (1<<markShift - 1)
		if slot > 0 {
			copy(output[offset:][:length], work[(slot-1)*markPage:])
			m.SetDone(offset, length)
		}
		final = final.Add(offset, length)
	}
	return final
}
