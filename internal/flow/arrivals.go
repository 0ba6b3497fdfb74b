package flow

import (
	"p2pd/internal/shm"
	"p2pd/internal/stripe"
)

// arrival is a chunk that has memory to land in: its sink's, or a spare buffer, or first the one and then the other.
type arrival struct {
	memory []byte // the sink's
	spare  *spare
	whole  bool // in the spare buffer
}

// arrivals is the chunks of one flow that have not yet reached their sink, by index.
type arrivals map[int64]arrival

func (a *arrivals) set(index int64, chunk arrival) {
	if *a == nil {
		*a = arrivals{}
	}
	(*a)[index] = chunk
}

// catch gives the links a spare buffer for a chunk. It reports true if the chunk has none, and must be refused.
func (a *arrivals) catch(p *peer, from *budget, key stripe.Key, length int) (refused bool) {
	if _, caught := (*a)[key.Index]; caught {
		return false
	}
	buffer := from.take(length)
	if buffer == nil {
		return true
	}
	a.set(key.Index, arrival{spare: buffer})
	p.network.Expect(p.name, key, buffer.memory)
	return false
}

// land notes that the links are done with a chunk. It reports true if that is now in its sink's memory.
// One that meets a hole there never is.
func (a arrivals) land(index int64) (delivered bool) {
	chunk, known := a[index]
	if !known {
		return false
	}
	if chunk.memory == nil {
		chunk.whole = true
		a[index] = chunk
		return false
	}
	delete(a, index)
	if chunk.spare == nil {
		return true
	}
	defer chunk.spare.free()
	return shm.Copy(chunk.memory, chunk.spare.memory) == nil
}

// drop takes a chunk's memory back from the links.
func (a arrivals) drop(p *peer, key stripe.Key) {
	chunk, known := a[key.Index]
	if !known {
		return
	}
	if !chunk.whole {
		p.network.Revoke(p.name, key)
	}
	if chunk.spare != nil {
		chunk.spare.free()
	}
	delete(a, key.Index)
}

func (a arrivals) dropAll(p *peer, flow uint64) {
	for index := range a {
		a.drop(p, stripe.Key{Flow: flow, Index: index})
	}
}
