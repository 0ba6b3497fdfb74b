package collective

// The ranks of an all-to-all each know only their own counts. A node's balance adds a hash of each size that its ranks send,
// and subtracts one of each that they expect. So every node learns whether all pairs agree, without seeing them all.

import (
	"fmt"

	"github.com/zeebo/xxh3"

	"p2pd/internal/proto"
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
	if r.kind() == schedule.AllToAll {
		for _, src := range r.group.local() {
			for _, dst := range r.group.Ranks[node] {
				counts = append(counts, r.calls[src].sends[dst])
			}
		}
	}
	return counts
}

// explainImbalance follows a verdict that some pair differs. Only the nodes of the two ranks can tell which, and the others
// wait to hear it from them. A tree's votes have no counts, so there each node now sends them to every other.
func (r *run) explainImbalance() {
	g := r.group
	if r.failure != nil {
		return
	}
	for node := range g.Names {
		if g.tree && node != g.node {
			g.tell(node, message{kind: kindCounts, seq: r.seq, vote: vote{counts: r.countsFor(node)}})
		}
	}
	r.checkCounts(g.node, r.countsFor(g.node))
	for edge, node := range g.neighbors {
		r.checkCounts(node, r.heard[edge].counts)
	}
}

// checkCounts fails the run if a node's ranks send other sizes than those here expect. The run may be nil.
func (r *run) checkCounts(node int, counts []int64) {
	if r == nil || r.failure != nil {
		return
	}
	g := r.group
	senders, receivers := g.Ranks[node], g.local()
	for i, size := range counts[:min(len(counts), len(senders)*len(receivers))] {
		src, dst := senders[i/len(receivers)], receivers[i%len(receivers)]
		c := r.calls[dst]
		if c != nil && c.receives != nil && c.receives[src] != size {
			sent, expected := size/r.first.Element, c.receives[src]/r.first.Element
			f := g.rankFailure(proto.Mismatch, src, fmt.Sprintf("sends %d %s to %s, which expects %d", sent, r.first.DType, g.who(dst), expected))
			f.opponent = g.atRank(dst)
			r.fail(f)
			return
		}
	}
}
