package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"p2pd/internal/proto"
)

func waitingFor(rank int) Report { return Report{Pending: 1, Waits: []Wait{{Peer: rank}}} }
func calling(number uint64) Report {
	return Report{Pending: 1, Called: number, Waits: []Wait{{Collective: number}}}
}

// groupOf puts rank r on node nr. A report with a negative Size is left out.
func groupOf(silent map[string]string, reports ...Report) *Group {
	s := Survey{Silent: silent}
	for rank, r := range reports {
		if s.Nodes = append(s.Nodes, fmt.Sprint("n", rank)); r.Size >= 0 {
			r.Place, r.Size = Place{Group: "job", Epoch: 1, Rank: rank, Node: s.Nodes[rank]}, len(reports)
			s.Reports = append(s.Reports, r)
		}
	}
	return New(s)
}

func TestTheRootOfAChainIsFound(t *testing.T) {
	absent, moving := Report{Size: -1}, Report{Pending: 1, Waits: []Wait{{Peer: 1, Met: true}}}
	ahead := waitingFor(0)
	ahead.Last = &proto.OperationStatus{Operation: "barrier", State: "ok"}
	for name, c := range map[string]struct {
		group *Group
		roots []int
		cause string
	}{
		"a chain":                      {groupOf(nil, waitingFor(2), waitingFor(0), Report{}), []int{2}, `rank 1 waits for rank 0, which waits for rank 2; rank 2 on node "n2" has not begun`},
		"through a collective":         {groupOf(nil, calling(5), waitingFor(2), Report{Called: 5}), []int{2}, "rank 0 waits for rank 1, which waits for rank 2"},
		"two late ranks":               {groupOf(nil, Report{Called: 4}, calling(5), Report{Called: 4}), []int{0, 2}, "held up by ranks 0 and 2"},
		"a circle":                     {groupOf(nil, waitingFor(1), waitingFor(2), waitingFor(1)), []int{1, 2}, "circle, so one of ranks 1 and 2"},
		"a transfer that moves":        {groupOf(nil, moving, Report{Pending: 1}), nil, ""},
		"a frozen receiver":            {groupOf(nil, moving, Report{Pending: 1, Unanswered: time.Minute}), []int{1}, "has not answered its daemon for 1m0s"},
		"a silent node":                {groupOf(map[string]string{"n1": "it is down"}, calling(1), absent), []int{1}, `rank 1 on node "n1" cannot be asked: it is down`},
		"a rank that left is not late": {groupOf(nil, calling(1), absent, Report{}), []int{2}, "rank 0 waits for rank 2"},
		"any source":                   {groupOf(nil, waitingFor(-1), Report{}), nil, "from any rank is awaited by rank 0"},
		"a receive posted ahead":       {groupOf(nil, waitingFor(1), ahead), []int{1}, "has gone on since"},
	} {
		d, _ := c.group.Trace(Anyone)
		if !slices.Equal(d.Roots, c.roots) || !strings.Contains(d.Cause, c.cause) || c.cause == "" && d.Cause != "" {
			t.Errorf("%s: roots %v, because %s", name, d.Roots, d.Cause)
		}
	}
}

func TestBytesThatCannotMoveAreNoDeadlock(t *testing.T) {
	// Each end of a file transfer keeps a receive posted for news of the other's failure.
	listening := func(peer int, others ...Wait) Report {
		return Report{Pending: 1 + len(others), Called: 1, Last: &proto.OperationStatus{State: "running"}, Waits: append([]Wait{{Peer: peer, Tag: -3}}, others...)}
	}
	cutOff := func(r Report, node string) Report {
		r.Obstacles = map[string]string{node: "no chunk has got through"}
		return r
	}
	sending, receiving := listening(1, Wait{Peer: 1, Sends: true, Met: true}), listening(0, Wait{Peer: 0, Met: true})
	young := listening(1)
	young.Matched = true
	const fault = `is held up by the network: from node "n0" to node "n1", no chunk has got through`

	for name, c := range map[string]struct {
		group *Group
		cause string
	}{
		"chunks that are stuck":       {groupOf(nil, cutOff(sending, "n1"), receiving), fault},
		"chunks that are slow":        {groupOf(nil, sending, receiving), ""},
		"a transfer that is young":    {groupOf(nil, young, listening(0)), "waits for bytes to cross"},
		"an offer on its way":         {groupOf(nil, listening(1, Wait{Peer: 1, Tag: 7, Sends: true}), listening(0, Wait{Peer: 0, Tag: 7})), ""},
		"an outcome that is stuck":    {groupOf(nil, cutOff(waitingFor(1), "n1"), waitingFor(0)), fault},
		"a collective that is slow":   {groupOf(nil, listening(1, Wait{Collective: 1}), listening(0, Wait{Collective: 1})), ""},
		"a collective that is stuck":  {groupOf(nil, cutOff(calling(1), "n1"), calling(1), calling(1)), fault},
		"a rank behind a stuck send":  {groupOf(nil, cutOff(sending, "n1"), receiving, waitingFor(1)), fault},
		"a rank behind a slow send":   {groupOf(nil, sending, receiving, waitingFor(1)), "waits for bytes to cross"},
		"a frozen rank stalls chunks": {groupOf(nil, cutOff(sending, "n1"), Report{Unanswered: time.Minute}), "stopped or frozen"},
		"tags that differ":            {groupOf(nil, listening(1, Wait{Peer: 1, Tag: 7, Sends: true}), listening(0, Wait{Peer: 0, Tag: 8})), "circle"},
	} {
		d, _ := c.group.Trace(Anyone)
		if !strings.Contains(d.Cause, c.cause) || c.cause == "" && d.Cause != "" || c.cause != "circle" && strings.Contains(d.Cause, "circle") {
			t.Errorf("%s: %s", name, d.Cause)
		}
	}
}

func TestTheLargestGroupIsToldInAFewWords(t *testing.T) {
	reports := make([]Report, 1<<14)
	for rank := range len(reports) - 1 {
		reports[rank] = waitingFor(rank + 1)
	}
	d, _ := groupOf(nil, reports...).Trace(0)
	if !strings.HasPrefix(d.Cause, "rank 0 waits for rank 1, which through 16381 more waits for rank 16383;") || len(d.Cause) > 200 {
		t.Fatal(d.Cause)
	}
}
