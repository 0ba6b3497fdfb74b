package collective

// A client with many small collectives in flight holds their inputs back, and the daemon pulls each just before its turn.
// So neither inputs nor results pile up here, however many there are and however slow a rank is.

import (
	"bytes"
	"fmt"
	"slices"

	"p2pd/internal/proto"
)

// pullAhead hides the trip to the client.
const pullAhead = 16

func (g *group) pull() {
	if !g.holding {
		return
	}
	for ahead := range uint64(pullAhead) {
		r := g.runs[g.announced+1+ahead]
		if r == nil || g.stored > maxGroupStore/2 && (ahead > 0 || g.live > 0) {
			return
		}
		for _, rank := range g.local() {
			if c := r.calls[rank]; c != nil && c.held && !c.pulled {
				c.pulled = true
				c.rank.session.client.Pull(proto.Pull{Op: c.id})
			}
		}
	}
}

// Push takes an input that was pulled.
func (s *Session) Push(f proto.Push) error {
	c := s.calls[f.Op]
	if c == nil || !c.held {
		return nil // it has failed meanwhile, or this is a repeat
	}
	if int64(len(f.Data)) != c.inSize {
		return fmt.Errorf("%d bytes were pushed, not %d", len(f.Data), c.inSize)
	}
	if c.in.Memory, c.held = bytes.Clone(f.Data), false; c.run.charge(len(f.Data)) {
		c.rank.group.advance()
	}
	return nil
}

// lacksInput needs every local rank to have arrived.
func (r *run) lacksInput() bool {
	return slices.ContainsFunc(r.group.local(), func(rank int) bool { return r.calls[rank].held })
}
