package fetch

import "maps"

// Progress is how far a fetch has come, over all its rounds. Sizes are in bytes.
type Progress struct {
	// Received has what each node has delivered intact, and Reused is what was copied from the base.
	Received map[string]int64
	Reused   int64
	// Awaited has the nodes that owe pieces just now.
	Awaited map[string]bool
}

// Progress may be called by any goroutine, also once the round has been closed.
func (r *Round) Progress() Progress {
	owner := r.fetch.replica.owner
	owner.Lock()
	defer owner.Unlock()

	p := Progress{Received: maps.Clone(r.fetch.received), Reused: r.fetch.reused, Awaited: map[string]bool{}}
	for _, s := range r.opened {
		if len(s.awaited) > 0 {
			p.Awaited[s.node] = true
		}
	}
	return p
}

// count needs the replica's owner.
func (f *Fetch) count(a arrival) {
	size := int64(len(f.replica.Memory(a.piece)))
	if a.source == nil {
		f.reused += size
	} else {
		f.received[a.source.node] += size
	}
}
