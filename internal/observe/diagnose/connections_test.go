package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"p2pd/internal/proto"
)

func processOf(rank int) proto.Process {
	return proto.Process{Node: fmt.Sprint("n", rank), Rank: rank, Label: "python"}
}

// waitingRing has a rank on each node, which has waited for the one before it for so many seconds. Connection n leads to rank n.
func waitingRing(seconds ...time.Duration) (ranks []ProcessReport) {
	size := len(seconds)
	for rank := range size {
		in := End{Name: uint32(rank), Connected: true}
		out := End{Name: uint32((rank + 1) % size), Sends: true, Connected: true}
		r := ProcessReport{Process: processOf(rank), Ends: []End{in, out}}
		if seconds[rank] > 0 {
			r.Waits = []ConnectionWait{{End: in, Peer: processOf((rank + size - 1) % size), For: seconds[rank] * time.Second}}
		}
		ranks = append(ranks, r)
	}
	return ranks
}

// follow asks as the node of the last rank would, and expects one holdup. A rank with no ends is on a node that is down.
func follow(t *testing.T, ranks []ProcessReport) (h proto.Holdup, asked int) {
	t.Helper()
	c, own := NewConnections(), ranks[len(ranks)-1].Node
	for nodes := []string{own}; len(nodes) > 0; nodes = c.Unasked() {
		asked++
		r := ranks[slices.IndexFunc(ranks, func(r ProcessReport) bool { return r.Node == nodes[0] })]
		if r.Ends == nil {
			c.AddSilent(r.Node, "it is down")
		} else {
			c.Add(r.Node, []ProcessReport{r})
		}
	}
	holdups := c.Holdups(own)
	if len(holdups) != 1 {
		t.Fatalf("%+v", holdups)
	}
	return holdups[0], asked
}

func TestALongChainIsAbridgedAndOnlyItsNodesAreAsked(t *testing.T) {
	h, asked := follow(t, waitingRing(1, 1, 0, 9, 8, 7, 6, 5))
	want := `rank 7 (python) on node "n7" has waited 5s for rank 6 (python) on node "n6", which through 3 more waits for rank 2 (python) on node "n2"; `
	if h.Kind != heldByIdle || h.Root != processOf(2) || h.Seconds != 5 || asked != 6 || !strings.HasPrefix(h.Cause, want) {
		t.Fatalf("%d nodes gave %+v", asked, h)
	}
}

func TestWhatEndsAChainOfConnections(t *testing.T) {
	for kind, change := range map[string]func(rank *ProcessReport){
		heldByStopped: func(r *ProcessReport) { r.Unpolled = time.Second },
		heldByNetwork: func(r *ProcessReport) { r.Ends[1].Bytes = 64 },
		heldByAbsent:  func(r *ProcessReport) { r.Ends = r.Ends[:1] },
		heldByIdle:    func(r *ProcessReport) { r.Waits = nil },
		heldByCircle:  func(*ProcessReport) {},
	} {
		ranks := waitingRing(7, 6, 9, 8)
		change(&ranks[1])
		h, _ := follow(t, ranks)
		if h.Kind != kind || h.Root != processOf(1) {
			t.Errorf("%s: %+v", kind, h)
		}
	}
}

func TestConnectionsThatTheLinksHoldUpFormNoCircle(t *testing.T) {
	ranks := waitingRing(7, 6, 9, 8)
	ranks[2].Waits[0].Trouble = "out of reach"
	h, _ := follow(t, ranks)
	if h.Kind != heldByNetwork || !strings.HasSuffix(h.Cause, "out of reach") {
		t.Fatalf("%+v", h)
	}
}

func TestANodeThatCannotBeAskedIsTheNetworksFault(t *testing.T) {
	ranks := waitingRing(1, 1, 1)
	ranks[0].Ends = nil
	h, _ := follow(t, ranks)
	if h.Kind != heldByNetwork || !strings.HasSuffix(h.Cause, `node "n0" cannot be asked: it is down`) {
		t.Fatalf("%+v", h)
	}
}

func TestRanksOfOneNodeThatShareARootGiveOneHoldup(t *testing.T) {
	ranks := waitingRing(0, 3, 2, 1)
	for i := range ranks {
		for j := range ranks[i].Waits {
			ranks[i].Waits[j].Peer.Node = "n"
		}
	}
	c := NewConnections()
	c.Add("n", ranks)
	holdups := c.Holdups("n")
	if len(holdups) != 1 || holdups[0].Root.Rank != 0 || holdups[0].Seconds != 3 {
		t.Fatalf("%+v", holdups)
	}
}
