package collective

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
)

// oneRankEach returns a world whose node r holds rank r.
func oneRankEach(t *testing.T, nodes int) *world {
	var names []string
	for node := range nodes {
		names = append(names, fmt.Sprint(node))
	}
	return newWorld(t, 1, names)
}

// restart gives the only rank of a node a new daemon, which takes the group up with all others.
// The rank has ended so many collectives, none with a result, and has yet to post any again.
func (w *world) restart(rank int, ended uint64) {
	c := w.clients[rank]
	names := c.rank.group.Names
	n := w.nodes[names[rank]]
	c.ops = c.ops[:ended]
	c.regions = newRegions(w, c.work)
	n.flows = flow.New(n, flow.DefaultLimits, 100)
	n.Engine = New(n.flows, trace.Counting(), w, n.measuresNear)
	c.rank = n.Attach(c, c.regions).Resume(n.tracker.Open(trace.Track{Epoch: 9, Rank: rank}), names, w.sites, proto.Progress{Ended: ended})
	c.rank.Freeze(true)
	c.rank.Complete()

	for other, survivor := range w.clients {
		if other != rank {
			survivor.rank.Freeze(true)
			survivor.rank.Lose(n.name)
			c.rank.Rejoin(names[other], survivor.rank.Position())
			survivor.rank.Rejoin(n.name, c.rank.Position())
		}
	}
	for _, c := range w.clients {
		c.rank.Freeze(false)
	}
	w.run()
}

// addOne has some ranks call an all-reduce in which each gives that many ones.
func (w *world) addOne(size int, clients ...*client) {
	for _, c := range clients {
		c.post(sumOf(size), bytes.Repeat([]byte{1}, size), size)
	}
	w.run()
}

func (w *world) checkSum(size int) {
	for rank, c := range w.clients {
		o := c.ops[len(c.ops)-1]
		if !bytes.Equal(o.atEnd, bytes.Repeat([]byte{byte(len(w.clients))}, size)) {
			w.t.Fatalf("rank %d lacks the sum: done is %v, with %v", rank, o.done, o.code)
		}
	}
	w.checkNothingIsLeft()
}

func (w *world) checkLastEnded(want proto.Code, clients ...*client) {
	for _, c := range clients {
		o := c.ops[len(c.ops)-1]
		if !o.done || o.code != want {
			w.t.Fatalf("rank %d did not end with %v: done is %v, with %v", c.rank.number, want, o.done, o.code)
		}
	}
}

func TestANodeThatLostASmallResultGetsTheOthersPayloadAgain(t *testing.T) {
	w := oneRankEach(t, 2)
	w.addOne(3, w.clients...)
	w.restart(1, 0)
	w.addOne(3, w.clients[1])
	w.checkSum(3)
}

// Rank 1 gives up after its node has voted, and its daemon dies before it has said so. It would now repeat the call that rank 0 is past.
func TestAFailureThatACrashHasHiddenFromANodeWithTheResultBreaksTheGroup(t *testing.T) {
	w := oneRankEach(t, 2)
	w.addOne(3, w.clients[1])
	w.addOne(3, w.clients[0])
	w.restart(1, 1)
	w.addOne(3, w.clients...)
	w.checkLastEnded(proto.PeerLost, w.clients...)
}

func TestAFailureThatAllHaveHeardOfOutlivesARestart(t *testing.T) {
	w := oneRankEach(t, 2)
	w.addOne(3, w.clients[0])
	w.addOne(4, w.clients[1])
	w.restart(1, 1)
	w.addOne(3, w.clients...)
	w.checkSum(3)
}

// callWithoutNode17 has every rank of a tree call a large collective, but node 17's with a daemon that has gone.
func callWithoutNode17(t *testing.T, size int) *world {
	w := oneRankEach(t, 18)
	w.addOne(size, w.clients[1:]...)
	w.restart(17, 0)
	w.addOne(size, w.clients[0])
	return w
}

func TestATreeWaitsForARankToPostAgain(t *testing.T) {
	const size = 1 << 20
	w := callWithoutNode17(t, size)
	w.addOne(size, w.clients[17])
	w.checkSum(size)
}

func TestARankThatLeavesInsteadOfPostingAgainFailsTheCollective(t *testing.T) {
	w := callWithoutNode17(t, 1<<20)
	w.clients[17].rank.Close("", "has left the group")
	w.run()
	w.checkLastEnded(proto.PeerLost, w.clients[:17]...)
}

// Nodes 0 and 1 lose each other, and node 2 can reach both. It has their votes for the first collective, and gets none for the second.
func TestTwoNodesThatLoseEachOtherDoNotLeaveAThirdWaiting(t *testing.T) {
	for _, voted := range []bool{true, false} {
		w := oneRankEach(t, 3)
		w.cut = map[[2]string]bool{{"0", "1"}: true, {"1", "0"}: true}
		if voted {
			w.addOne(1<<20, w.clients[:2]...)
		}
		w.addOne(1<<20, w.clients[2])

		for rank, c := range w.clients[:2] {
			c.rank.Gone(1-rank, "was lost with its node")
			c.rank.group.engine.Down(fmt.Sprint(1-rank), errors.New("no answer"))
		}
		w.run()
		w.checkLastEnded(proto.PeerLost, w.clients[2])
	}
}

func TestVotesAreKeptOnlyUntilTheyAreStable(t *testing.T) {
	w := newWorld(t, 1, []string{"a", "b", "c"})
	for range 5 {
		w.postAverage(schedule.AllReduce, 3, -1)
		w.run()
	}
	if kept := len(w.nodes["a"].group(9).kept); kept != 1 {
		t.Fatalf("the votes of %d collectives are kept", kept)
	}
}

// The first rank's input is a copy, as in the bounce buffer, so its daemon could make every piece again. But another
// attempt may cut shorter ones, and a client whose daemon is then killed has only the marks to go by.
func TestMarksCoverAllThatWasWrittenThroughSeveralAttempts(t *testing.T) {
	const size = 1 << 20
	call := sumOf(size)
	call.Kind = uint8(schedule.ReduceScatter)
	for seed := range uint64(20) {
		w := newWorld(t, seed, []string{"a", "b"})
		owner := w.clients[0]
		input, tensor := bytes.Repeat([]byte{1}, 2*size), bytes.Repeat([]byte{1}, size)
		marks := make(proto.Marks, proto.MarksSize(size))
		share := func(region uint64, memory []byte) proto.Place {
			w.must(owner.regions.Map(proto.Map{Region: region}, memory, nil))
			return proto.Place{Where: proto.Shared, Region: region}
		}
		owner.ops = []*op{{}}
		w.must(owner.rank.Submit(proto.Collective{
			Seq: 1, Call: call, Work: proto.Area{Region: 1 << 32}, In: share(1, input), Out: share(2, tensor), Marks: share(3, marks),
		}))
		w.clients[1].post(call, input, size)

		var marked int64
		var watch func()
		watch = func() {
			before := marked
			marked = coveredBytes(marks.Recover(nil, tensor, owner.work))
			if marked < before {
				t.Fatalf("seed %d: the marks covered %d bytes, and now cover %d", seed, before, marked)
			}
			if before == 0 && marked > 0 {
				owner.rank.Lose("b")
				owner.rank.Rejoin("b", w.clients[1].rank.Position())
				owner.rank.Freeze(false)
			}
			if len(w.busy) > 0 {
				w.later(nil, watch)
			}
		}
		watch()
		w.run()
		w.checkLastEnded(proto.OK, w.clients...)
		if bytes.Count(tensor, []byte{2}) != size {
			t.Fatalf("seed %d: the sum is wrong", seed)
		}
	}
}

func coveredBytes(ranges proto.Ranges) (count int64) {
	for i := 0; i < len(ranges); i += 2 {
		count += ranges[i+1] - ranges[i]
	}
	return count
}
