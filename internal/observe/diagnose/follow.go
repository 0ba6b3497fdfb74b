package diagnose

// The rank that holds a group up may itself be waiting in another group. This file follows the waits there.

import (
	"slices"

	"p2pd/internal/proto"
)

// maxGroupsFollowed bounds a chain of waits that leads from one group into another.
const maxGroupsFollowed = 4

// Chain is the diagnosis of one group, with a Cause that goes on through the groups that its waits lead into.
type Chain struct {
	proto.Diagnosis
	// Holders are the ranks at which the waits end, in whatever group.
	Holders []proto.Holder
	// Unclear says that some rank waits for a message from any rank, which points at nobody.
	Unclear bool

	first *Group // the group of the diagnosis
}

// Groups holds what has been learned of some groups, by epoch. A group that has been found to be gone is nil.
type Groups map[uint64]*Group

// Follow traces the waits of a rank, or of Anyone. The chain is nil if the first group is gone or not yet known.
// If the waits lead to a group that is not yet known, that place is returned too.
func (known Groups) Follow(from Place) (chain *Chain, unknown *Place) {
	group, asked := known[from.Epoch]
	if !asked {
		return nil, &from
	}
	if group == nil {
		return nil, nil
	}

	diagnosis, next := group.Trace(from.Rank)
	chain = &Chain{Diagnosis: diagnosis, Holders: group.holders(diagnosis.Roots), first: group}
	chain.Unclear = diagnosis.Cause != "" && len(diagnosis.Roots) == 0

	seen := map[uint64]bool{from.Epoch: true}
	// A rank that waits for bytes goes on when those arrive, so the order of the calls is then not to blame.
	inTransit := group.AnyInTransit()
	for next != nil && next.Epoch != 0 && len(seen) < maxGroupsFollowed {
		if seen[next.Epoch] {
			if !inTransit {
				chain.Cause += ": the ranks seem to call their groups in different orders"
			}
			break
		}
		seen[next.Epoch] = true

		further, asked := known[next.Epoch]
		if !asked {
			return chain, next
		}
		if further == nil {
			break
		}
		inTransit = inTransit || further.AnyInTransit()
		next = chain.extend(group, further, next)
		group = further
	}
	return chain, nil
}

// extend goes on from a root of the last group, which waits at a place in the next. It returns where the waits lead then.
func (c *Chain) extend(last, next *Group, at *Place) *Place {
	diagnosis, after := next.Trace(at.Rank)
	if diagnosis.Cause != "" {
		c.Cause += "; there, " + diagnosis.Cause
	}
	if len(diagnosis.Roots) == 0 {
		return after
	}

	// The rank that led here only passes the wait on.
	passesOn := func(h proto.Holder) bool {
		return h.Group == last.name && last.has(h.Rank) && last.reports[h.Rank] != nil && last.reports[h.Rank].Elsewhere == at
	}
	c.Holders = append(next.holders(diagnosis.Roots), slices.DeleteFunc(c.Holders, passesOn)...)
	return after
}

func (g *Group) holders(roots []int) (holders []proto.Holder) {
	for _, rank := range roots[:min(len(roots), maxNamed)] {
		holders = append(holders, proto.Holder{Group: g.name, RankProcess: g.process(rank), State: g.ranks[rank].State})
	}
	return holders
}
