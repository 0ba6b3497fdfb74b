package collective

// The ranks of an all-to-all each know only their own counts. A node's balance adds a hash of each size that its ranks send,
// and subtracts one of each that they expect. So every node learns whether all pairs agree, without seeing them all.

import (
	"fmt"

	"github.com/zeebo/xxh3"

	"p2pd/internal/schedule"
	"p2pd/internal/wire"
)

func (r *run) ownBalance() (balance uint64) {
	var scratch [16]byte
	hash := func(src, dst int, size int64) uint64 {
		return xxh3.Hash(wire.Writer(scratch[:0]).Int(src).Int(dst).I64(size))
	}
	for rank, c := range r.calls {
		for other := range c.sends {
			balance += hash(rank, other, c.sends[other]) - hash(other, rank, c.receives[other])
		}
	}
	return balance
}

func (r *run) countsFor(node int) (counts []int64) {
	if schedule.Kind(r.first.Kind) == schedule.AllToAll {
		for _, src := range r.group.local() {
			for _, dst := range r.group.Ranks[node] {
				counts = append(counts, r.calls[src].sends[dst])
			}
		}
	}
	return counts
}

func (r *run) imbalance() string {
	g := r.group
	for node, p := range r.peers {
		for i, size := range p.counts[:min(len(p.counts), len(g.Ranks[node])*len(g.local()))] {
			src, dst := g.Ranks[node][i/len(g.local())], g.local()[i%len(g.local())]
			if c := r.calls[dst]; c != nil && c.receives != nil && c.receives[src] != size {
				return fmt.Sprintf("%s sends %d %s to %s, which expects %d",
					g.who(src), size/r.first.Element, r.first.DType, g.who(dst), c.receives[src]/r.first.Element)
			}
		}
	}
	return ""
}
