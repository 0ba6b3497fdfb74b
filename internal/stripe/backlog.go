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

// parcel is a chunk's state from Put until the last copy of it has been accounted for.
type parcel struct {
	Chunk
	put      time.Time
	attempts uint32
	copies   int // flights that point here
	hopes    int // those of them that are not abandoned
	queued   bool
	done     bool
}

// backlog orders the chunks that wait for a lane: resends first, then the flow that has been served least.
type backlog struct {
	resends fifo.Queue[*parcel]
	flows   []*flow
	spare   []*flow
}

type flow struct {
	id      uint64
	served  int64
	parcels fifo.Queue[*parcel]
}

func (b *backlog) push(p *parcel) {
	p.queued = true
	if p.attempts > 0 {
		b.resends.Push(p)
		return
	}
	for _, f := range b.flows {
		if f.id == p.Share {
			f.parcels.Push(p)
			return
		}
	}
	f := reuse(&b.spare)
	f.id, f.served = p.Share, 0
	if len(b.flows) > 0 {
		f.served = b.flows[b.neediest()].served
	}
	f.parcels.Push(p)
	b.flows = append(b.flows, f)
}

func (b *backlog) neediest() int {
	best := 0
	for i, f := range b.flows {
		if f.served < b.flows[best].served {
			best = i
		}
	}
	return best
}

// peek returns the parcel that pop would remove, or nil.
func (b *backlog) peek() *parcel {
	switch {
	case b.resends.Len() > 0:
		return *b.resends.At(0)
	case len(b.flows) > 0:
		return *b.flows[b.neediest()].parcels.At(0)
	}
	return nil
}

func (b *backlog) pop() {
	if b.resends.Len() > 0 {
		b.resends.Pop().queued = false
		return
	}
	i := b.neediest()
	f := b.flows[i]
	p := f.parcels.Pop()
	p.queued = false
	f.served += int64(len(p.Data))
	if f.parcels.Len() == 0 {
		b.flows = slices.Delete(b.flows, i, i+1)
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
