package diagnose

import (
	"fmt"
	"testing"
	"time"

	"p2pd/internal/proto"
)

func TestATimeoutIsTheFaultOfTheRootThatItsOwnWaitLeadsTo(t *testing.T) {
	alsoFromRank1 := func(peer int) Report { return Report{Pending: 2, Waits: []Wait{{Peer: peer}, {Peer: 1}}} }
	inSubgroup := Report{Elsewhere: &Place{Group: "subgroup", Epoch: 2}}
	frozenInSubgroup := inSubgroup
	frozenInSubgroup.Unanswered = time.Minute

	// Rank 0's first wait has timed out.
	for name, c := range map[string]struct {
		group            *Group
		awaited, culprit int
	}{
		"a chain":                         {groupOf(nil, waitingFor(1), waitingFor(2), Report{}), 1, 2},
		"a chain beside another receive":  {groupOf(nil, alsoFromRank1(2), Report{}, waitingFor(3), Report{}), 2, 3},
		"any rank beside another receive": {groupOf(nil, alsoFromRank1(proto.AnySource), Report{}), proto.NoRank, proto.NoRank},
		"a circle beside another receive": {groupOf(nil, alsoFromRank1(2), Report{}, waitingFor(0)), 2, 2},
		"two late ranks":                  {groupOf(nil, calling(1), Report{}, Report{}), 1, 1},
		"one of them waits in a subgroup": {groupOf(nil, calling(1), inSubgroup, Report{}), 1, 2},
		"both wait in subgroups":          {groupOf(nil, calling(1), inSubgroup, inSubgroup), 1, 1},
		"one of them is frozen there":     {groupOf(nil, calling(1), inSubgroup, frozenInSubgroup), 1, 2},
	} {
		chain, _ := Groups{1: c.group}.Follow(Place{Epoch: 1})
		culprit := chain.Culprit(0, c.group.reports[0].Waits[0], culpritAt(c.awaited))
		if culprit != culpritAt(c.culprit) {
			t.Errorf("%s: rank %d on node %q is blamed, not rank %d", name, culprit.Rank(), culprit.Node, c.culprit)
		}
	}
}

func culpritAt(rank int) proto.Culprit {
	if rank == proto.NoRank {
		return proto.Culprit{}
	}
	return proto.AtRank(rank, fmt.Sprint("n", rank))
}
