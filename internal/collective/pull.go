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
				c.tell().Pull(proto.Pull{Op: c.id})
			}
		}
	}
}

// Push takes an input that was pulled.
func (s *Session) Push(f proto.Push) (err error) {
	s.withCall(f.Op, func(c *call) { err = c.push(f.Data) })
	return err
}

func (c *call) push(data []byte) error {
	if !c.held {
		return nil // this is a repeat
	}
	if int64(len(data)) != c.inSize {
		return fmt.Errorf("%d bytes were pushed, not %d", len(data), c.inSize)
	}
	c.in.Memory, c.held = bytes.Clone(data), false
	c.run.charge(len(data))
	c.rank.group.advance()
	return nil
}

// lacksInput needs every local rank to have arrived.
func (r *run) lacksInput() bool {
	return slices.ContainsFunc(r.group.local(), func(rank int) bool { return r.calls[rank].held })
}
