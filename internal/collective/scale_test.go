//go:build !race

package collective

import (
	"bytes"
	"fmt"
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
