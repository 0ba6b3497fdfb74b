package diagnose

import (
	"slices"

	"p2pd/internal/proto"
)

// Culprit returns who is at fault for one wait of a rank: the rank of this group at the end of the waits that lead on from it.
// The operation itself knows only whom it has awaited, and that rank may be waiting for another.
func (c *Chain) Culprit(waiter int, wait Wait, awaited proto.Culprit) proto.Culprit {
	g := c.first
	var starts []int
	if g.has(awaited.Rank()) {
		starts = append(starts, awaited.Rank())
	}
	if wait.Collective != 0 {
		starts = append(starts, g.awaited(wait)...)
	}

	// The waiter may have other operations in flight, such as a receive posted ahead. Their roots have no part in this.
	_, reached := g.search(starts, func(rank int) bool { return rank == waiter })
	var roots []int
	for _, rank := range slices.Concat(starts, c.Roots) {
		_, isReached := reached[rank]
		isVictim := rank == waiter || g.blocked[rank] != ""
		if isReached && !isVictim && slices.Contains(c.Roots, rank) {
			roots = append(roots, rank)
		}
	}
	if len(roots) == 0 {
		return awaited
	}

	// A rank that is waiting in another group is probably held up there, so any other root comes first.
	root := roots[max(0, slices.IndexFunc(roots, g.waitsNowhereElse))]
	return proto.AtRank(root, g.ranks[root].Node)
}

func (g *Group) waitsNowhereElse(rank int) bool {
	return g.reports[rank] == nil || g.isStuck(rank) || g.reports[rank].Elsewhere == nil
}
