package collective

import (
	"bytes"
	"testing"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
)

// Node b's daemon dies with the result of an all-reduce that has ended on node a. Its client posts that again.
func TestANodeThatLostASmallResultGetsTheOthersPayloadAgain(t *testing.T) {
	names := []string{"a", "b"}
	w := newWorld(t, 1, names)
	want := w.postAverage(schedule.AllReduce, 3, -1)
	w.run()

	survivor, c, b := w.clients[0].rank, w.clients[1], w.nodes["b"]
	in := c.ops[0].in
	c.ops = nil
	b.flows = flow.New(b, flow.DefaultLimits, 100)
	b.Engine = New(b.flows, trace.Counting(), w)
	c.rank = b.Attach(c, c.regions).Resume(b.tracker.Open(trace.Track{Epoch: 9, Rank: 1}), names, 0, 0)
	c.post(survivor.group.kept.At(0).said[0].call, in, len(in))
	survivor.Lose("b")
	c.rank.Rejoin("a", survivor.Position().Settled)
	survivor.Rejoin("b", 0)
	c.rank.Complete()
	w.run()

	if c.ops[0].code != proto.OK || !bytes.Equal(c.ops[0].atEnd, want[1]) {
		t.Fatalf("it ended with %v and %v", c.ops[0].code, c.ops[0].atEnd)
	}
	w.checkNothingIsLeft()
}

func TestVotesAreKeptOnlyUntilTheOthersHaveSettled(t *testing.T) {
	w := newWorld(t, 1, []string{"a", "b", "c"})
	for range 5 {
		w.postAverage(schedule.AllReduce, 3, -1)
		w.run()
	}
	if kept := w.nodes["a"].group(9).kept.Len(); kept != 1 {
		t.Fatalf("the votes of %d collectives are kept", kept)
	}
}
