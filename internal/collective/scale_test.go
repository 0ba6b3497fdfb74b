//go:build !race

package collective

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"p2pd/internal/schedule"
)

func TestASmallAllReduceOn1024NodesTakesTwoMessagesForEach(t *testing.T) {
	const nodes, ranks = 1024, 8192
	names := make([]string, ranks)
	for rank := range names {
		names[rank] = fmt.Sprint(rank * nodes / ranks)
	}
	w := newWorld(t, 1, names)
	w.quick = true
	want := w.postAverage(schedule.AllReduce, 3, -1)
	w.run()
	w.checkNothingIsLeft()
	for rank, c := range w.clients {
		if !bytes.Equal(c.ops[0].atEnd, want[rank]) {
			t.Fatalf("rank %d ended with %v and %v", rank, c.ops[0].code, c.ops[0].atEnd)
		}
	}

	var all, most int
	for _, n := range w.nodes {
		all, most = all+n.messages, max(most, n.messages)
	}
	if all != 2*(nodes-1) || most != fanout+1 {
		t.Errorf("it took %d messages, and %d from one node", all, most)
	}
}

func TestEveryNodeOfADeepTreeNamesTheRanksThatHaveNotCalled(t *testing.T) {
	w := oneRankEach(t, 300)
	// Node 18 has nodes 289 to 299 below it, and nothing comes from any of them.
	late := slices.Concat(w.clients[2:3], w.clients[18:19], w.clients[280:281], w.clients[289:])
	waiting := slices.DeleteFunc(slices.Clone(w.clients), func(c *client) bool { return slices.Contains(late, c) })
	check := func(first, last string) {
		for _, c := range waiting {
			said := c.rank.Waiting(0)[0]
			if !strings.Contains(said, first) || !strings.HasSuffix(said, last) {
				t.Fatalf("rank %d says: %s", c.rank.number, said)
			}
		}
	}

	w.addOne(3, waiting...)
	check(`: rank 2 on node "2", rank 18 on node "18", rank 280 on node "280", rank 289`, `"293" and 6 more have not called it`)
	w.addOne(3, late[:len(late)-1]...)
	check(`: rank 299 on node "299"`, " has not called it")
	w.addOne(3, w.clients[299])
	w.checkSum(3)
}
