package diagnose

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"p2pd/internal/proto"
)

func TestALargeFamilyIsOneEntryAndCrowdsNoGroupOut(t *testing.T) {
	const workers, servers = 200, 10
	byNode := map[string][]*Summary{"x": {
		{Name: "idle", Epoch: 1, Size: 1, Ranks: []HeldRank{{}}},
		{Name: "slow", Epoch: 2, Size: 1, Ranks: []HeldRank{{}}, Waited: 2 * time.Second},
		{Name: "short", Size: 40, Ranks: []HeldRank{{Rank: 1}}},
		{Name: "impossible", Size: 1 << 40, Ranks: []HeldRank{{}}},
		nil,
	}}
	for i := range workers * servers {
		roles := []string{fmt.Sprint("worker ", i/servers), fmt.Sprint("server ", i%servers)}
		for rank, node := range roles {
			part := &Summary{Name: fmt.Sprint(i), Family: "kv", Roles: roles, Epoch: uint64(10 + i), Size: 2, Waited: time.Minute}
			part.Ranks = []HeldRank{{Rank: rank, PID: 7}}
			byNode[node] = append(byNode[node], part)
		}
	}

	groups := Merge(byNode)
	chosen := Choose(groups, StuckAfter)
	if len(chosen) != maxChosenOfFamily+2 {
		t.Fatalf("%d groups were chosen", len(chosen))
	}
	slow, short := chosen[maxChosenOfFamily], chosen[maxChosenOfFamily+1]
	entries := Overview(groups, map[*Summary]*Chain{slow: {Holders: []proto.Holder{{}}}, short: short.Lacking()})

	var got []string
	for _, e := range entries {
		got = append(got, fmt.Sprint(e.Name, " ", e.State, " ", []int{e.Groups, e.Size, e.NodeCount, len(e.Ranks), len(e.HeldUpBy)}))
	}
	want := []string{"slow held up [1 1 1 1 1]", "short forming [1 40 1 1 16]", "kv waiting [2000 210 210 16 0]", "idle idle [1 1 1 1 0]"}
	if !slices.Equal(got, want) {
		t.Errorf("%q", got)
	}
}

func TestTheHolderIsAtTheEndOfTheWaitsInWhateverGroup(t *testing.T) {
	second := New(Survey{Nodes: []string{"n1", "n2"}, Reports: []Report{
		{Place: Place{Group: "second", Epoch: 2, Node: "n1"}, Size: 2, Pending: 1, Waits: []Wait{{Peer: 1}}},
		{Place: Place{Group: "second", Epoch: 2, Rank: 1, Node: "n2"}, Size: 2, PID: 7},
	}})
	passingOn := Report{Elsewhere: &Place{Group: "second", Epoch: 2, Node: "n1"}}
	known := Groups{1: groupOf(nil, calling(1), passingOn, Report{})}
	start := Place{Epoch: 1, Rank: Anyone}

	if _, unknown := known.Follow(start); unknown == nil || unknown.Epoch != 2 {
		t.Fatalf("it wants to know %+v", unknown)
	}
	known[2] = second
	chain, unknown := known.Follow(start)
	want := []proto.Holder{
		{Group: "second", RankProcess: proto.RankProcess{Rank: 1, Node: "n2", PID: 7}, State: "idle"},
		{Group: "job", RankProcess: proto.RankProcess{Rank: 2, Node: "n2"}, State: "idle"},
	}
	if unknown != nil || !slices.Equal(chain.Holders, want) {
		t.Errorf("%+v", chain.Holders)
	}
}
