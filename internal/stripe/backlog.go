package stripe

import (
	"os"
	"slices"
	"time"

	"p2pd/internal/fifo"
)

// Chunk is bulk data on its way out.
type Chunk struct {
	Key
	Data []byte
	// Share is the unit of fairness: those with chunks waiting get equal parts of the bundle.
	Share uint64
	// Prompt says that the sender waits for this chunk's receipt. Otherwise that may come with later traffic.
	Prompt bool
	// Behind is how much of the same transfer follows this chunk. It tells the body from the tail.
	Behind int64
	// Backing, if set, lets a plain-text link send Data with no copy.
	Backing Backing
	// Base, if set, is as long as Data and lent with it. What lands is then the XOR of the two, which always crosses compressed.
	Base []byte
}

// Backing is the place in a file at which some memory is mapped. The kernel may still read
// that place after the chunk has been recalled, so it suits staging and not a client's own tensor.
type Backing struct {
	File   *os.File
	Offset int64
}

// chunk is the state of a Chunk from Put until the last copy of it has been accounted for.
type chunk struct {
	Chunk
	put      time.Time
	attempts uint32
	copies   int // flights that point here
	live     int // those of them that are not abandoned
	queued   bool
	done     bool
}

// backlog orders the chunks that wait for a lane: resends first, then the share that has been served least.
type backlog struct {
	resends fifo.Queue[*chunk]
	shares  []*share
	spare   []*share
}

type share struct {
	id     uint64
	served int64
	chunks fifo.Queue[*chunk]
}

func (b *backlog) push(p *chunk) {
	p.queued = true
	if p.attempts > 0 {
		b.resends.Push(p)
		return
	}
	for _, f := range b.shares {
		if f.id == p.Share {
			f.chunks.Push(p)
			return
		}
	}
	f := reuse(&b.spare)
	f.id, f.served = p.Share, 0
	if len(b.shares) > 0 {
		f.served = b.shares[b.neediest()].served
	}
	f.chunks.Push(p)
	b.shares = append(b.shares, f)
}

func (b *backlog) neediest() int {
	best := 0
	for i, f := range b.shares {
		if f.served < b.shares[best].served {
			best = i
		}
	}
	return best
}

// peek returns the chunk that pop would remove, or nil.
func (b *backlog) peek() *chunk {
	switch {
	case b.resends.Len() > 0:
		return *b.resends.At(0)
	case len(b.shares) > 0:
		return *b.shares[b.neediest()].chunks.At(0)
	}
	return nil
}

func (b *backlog) pop() {
	if b.resends.Len() > 0 {
		b.resends.Pop().queued = false
		return
	}
	i := b.neediest()
	f := b.shares[i]
	p := f.chunks.Pop()
	p.queued = false
	f.served += int64(len(p.Data))
	if f.chunks.Len() == 0 {
		b.shares = slices.Delete(b.shares, i, i+1)
		b.spare = append(b.spare, f)
	}
}

// reuse takes a value off a free list, or makes one.
func reuse[T any](spare *[]*T) *T {
	last := len(*spare) - 1
	if last < 0 {
		return new(T)
	}
	v := (*spare)[last]
	*spare = (*spare)[:last]
	return v
}
