package transfer

import (
	"maps"
	"slices"

	"p2pd/chunk"
	"p2pd/internal/fifo"
	"p2pd/internal/region"
	"p2pd/internal/stripe"
)

const (
	// A pipe may always have minWindow under way, so that many small messages overlap, and never more than maxWindow.
	minWindow = 4 << 20
	maxWindow = 1 << 30

	// A quarter of staging is kept for pipes that hold none, a chunk each. Of the rest, a pipe may hold up to
	// stagingShare times what is still free. So it takes over a dozen stalled peers to hold up the next.
	stagingShare = 8
)

// flow is the bulk half of a send or a receive: its chunks begin in order and end in any.
type flow struct {
	owner flowOwner
	pipe  *pipe
	region.Buffer
	plan     chunk.Plan
	node     string
	transfer uint64

	begun, allowed int64 // counts of chunks
	moved          int64 // bytes
	slots          map[int64]slot
	listed, closed bool
}

type flowOwner interface {
	// begin starts the chunk at offset, which now has a slot.
	begin(offset int64, s slot)
	// begunAll follows each run of calls of begin.
	begunAll()
	// crossed says that the network is done with the chunk at offset.
	crossed(offset int64)
}

// slot is a chunk that is under way.
type slot struct {
	memory []byte
	at     int64 // in staging
	lent   bool  // the network has the memory; otherwise the client does
}

// pipe paces the flows between two ranks in one direction. They take turns, chunk by chunk.
type pipe struct {
	side          *side
	ready         fifo.Queue[*flow]
	held, staging int64 // bytes under way, and how many of them are in staging
	window        int64
	listed        bool
}

// side is one direction of a session: its staging, and the pipes that take turns at it.
type side struct {
	staging *region.Pool
	ready   fifo.Queue[*pipe]
	touched []*flow
}

func (f *flow) open(owner flowOwner, p *pipe, b region.Buffer) {
	f.owner, f.pipe, f.Buffer = owner, p, b
	f.Hold()
}

func (f *flow) key(offset int64) stripe.Key { return stripe.Key{Flow: f.transfer, Index: offset} }

// allow lets the first so many chunks begin.
func (f *flow) allow(chunks int64) {
	if f.slots == nil {
		f.slots = map[int64]slot{}
	}
	f.allowed = max(f.allowed, chunks)
	if p := f.pipe; !f.listed && f.begun < f.allowed {
		f.listed = true
		p.ready.Push(f)
		if !p.listed {
			p.listed = true
			p.side.ready.Push(p)
		}
	}
	f.pipe.side.pump()
}

func (f *flow) free(offset int64) {
	s := f.slots[offset]
	delete(f.slots, offset)
	length := int64(len(s.memory))
	f.pipe.held -= length
	if f.Staged {
		f.pipe.staging -= length
		f.pipe.side.staging.Give(s.at, length)
	}
}

// close takes all of the flow's memory back from the network.
func (f *flow) close(takeBack func(node string, key stripe.Key)) {
	if f.closed || f.pipe == nil {
		return
	}
	f.closed = true
	f.Release()
	if f.slots == nil {
		return
	}
	for _, offset := range slices.Sorted(maps.Keys(f.slots)) {
		if f.slots[offset].lent {
			takeBack(f.node, f.key(offset))
		}
		f.free(offset)
	}
	f.pipe.side.pump()
}

func (p *pipe) setWindow(window int64) { p.window = min(max(window, minWindow), maxWindow) }

// step begins one chunk if there is room, and returns its flow.
func (p *pipe) step() *flow {
	for p.ready.Len() > 0 && (*p.ready.At(0)).closed {
		p.ready.Pop()
	}
	if p.ready.Len() == 0 {
		return nil
	}
	f := *p.ready.At(0)
	offset, length := f.plan.Chunk(f.begun)
	if p.held > 0 && p.held+length > p.window {
		return nil
	}
	var s slot
	if pool := p.side.staging; f.Staged {
		ok := p.staging == 0 || p.staging <= stagingShare*(pool.Free()-int64(len(pool.Memory))/4)
		if ok {
			s.at, ok = pool.Take(length)
		}
		if !ok {
			return nil
		}
		s.memory = pool.Memory[s.at:][:length]
		p.staging += length
	} else {
		s.memory = f.Memory[offset:][:length]
	}
	p.held += length
	f.begun++
	p.ready.Pop()
	if f.listed = f.begun < f.allowed; f.listed {
		p.ready.Push(f)
	}
	f.owner.begin(offset, s)
	return f
}

// pump begins every chunk for which there is room.
func (s *side) pump() {
	for idle := 0; idle < s.ready.Len(); {
		p := s.ready.Pop()
		f := p.step()
		if p.listed = p.ready.Len() > 0; p.listed {
			s.ready.Push(p)
			idle++
		}
		if f != nil {
			s.touched, idle = append(s.touched, f), 0
		}
	}
	for _, f := range s.touched {
		f.owner.begunAll()
	}
	clear(s.touched)
	s.touched = s.touched[:0]
}
