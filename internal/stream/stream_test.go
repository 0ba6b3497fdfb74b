package stream

import (
	"errors"
	"flag"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"p2pd/internal/proto"
	"p2pd/link"
)

var seeds = flag.Int("seeds", 24, "how many runs with random faults")

const mib = 1 << 20

func connected(t *testing.T) (w *world, writer, reader *client) {
	w = newWorld(t, 1)
	reader, writer = w.nodes[1].listen(1), w.nodes[0].call(1)
	w.settle()
	return w, writer, reader
}

func (w *world) mustCarry(writer, reader *client, size int64) {
	w.t.Helper()
	written := writer.move(size)
	w.wait(time.Second)
	if read := reader.move(2 * size); written != size || read != size {
		w.t.Fatalf("of %d bytes, %d were written and %d read", size, written, read)
	}
}

func TestEveryByteArrivesOnceWhateverRestarts(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			const total = 10 * mib
			w := newWorld(t, uint64(seed))
			a, b := w.nodes[0], w.nodes[1]
			writers, readers := []*client{a.call(1), b.call(2)}, []*client{b.listen(1), a.listen(2)}

			for steps := 0; readers[0].position()+readers[1].position() < 2*total; steps++ {
				if steps > 100_000 {
					t.Fatalf("stuck at %d and %d", readers[0].position(), readers[1].position())
				}
				i, size := w.random.IntN(2), w.random.Int64N(1<<w.random.IntN(22))
				w.disturb(w.nodes[i])
				writers[i].move(min(size, total-writers[i].position()))
				readers[1-i].move(4 * size)
				writers[i].mustBeOpen()
				readers[i].mustBeOpen()
			}

			w.recover()
			for i := range writers {
				writers[i].close()
				w.wait(time.Second)
				writers[i].mustHaveEnded(proto.OK)
				readers[i].mustHaveEnded(proto.OK, "rank 0 (writer)", "has closed the stream")
			}
			w.mustBeEmpty()
		})
	}
}

// disturb takes one random step on a node.
func (w *world) disturb(n *node) {
	c, chance := n.clients[w.random.IntN(len(n.clients))], w.random.IntN(200)
	switch {
	case n.flows == nil:
		if chance < 50 {
			n.restart()
		}
	case chance == 0:
		n.kill()
	case chance == 1:
		n.stop()
	case chance < 40:
		c.connect()
	case chance < 80:
		c.attachIfMet()
	default:
		w.advance(5*time.Millisecond, func() {})
		for range w.random.IntN(8) {
			n.carry()
		}
	}
}

func (w *world) recover() {
	for _, n := range w.nodes {
		if n.flows == nil {
			n.restart()
		}
		for _, c := range n.clients {
			c.connect()
		}
	}
}

func TestWritingNeedsNoReaderUntilTheRingIsFull(t *testing.T) {
	w, writer, reader := connected(t)
	if written := writer.move(100 * mib); written != nearRing {
		t.Fatal(written)
	}
	w.settle()
	if writer.move(1) != 0 {
		t.Fatal("it wrote over bytes that were not read")
	}
	reader.move(nearRing / 4)
	w.settle()
	if written := writer.move(100 * mib); written != nearRing/4 {
		t.Fatal(written)
	}
}

func TestWhatWasWrittenIsDeliveredAfterItsWriterHasExited(t *testing.T) {
	w, writer, reader := connected(t)
	writer.move(3 * mib)
	writer.exit()
	if n := writer.node.engine.Undelivered(); n != 1 {
		t.Fatalf("a drain would wait for %d senders", n)
	}
	w.settle()
	reader.mustHaveEnded(proto.OK, `rank 0 (writer) on node "a" died`)
	if read := reader.move(4 * mib); read != 3*mib {
		t.Fatal(read)
	}
	w.mustBeEmpty()
}

func TestAReaderThatClosesFailsItsWriterOnlyIfBytesAreLost(t *testing.T) {
	for _, more := range []int64{0, 1} {
		w, writer, reader := connected(t)
		w.mustCarry(writer, reader, mib)
		reader.close()
		w.wait(time.Hour)
		reader.mustHaveEnded(proto.OK)
		writer.mustBeOpen()

		if writer.move(more) == 0 {
			writer.close()
			writer.mustHaveEnded(proto.OK)
		} else {
			writer.mustHaveEnded(proto.PeerLost, `rank 1 (reader) on node "b" has closed the stream`)
		}
		w.mustBeEmpty()
	}
}

func TestAHalfClosedSenderShowsNothingAsUnsent(t *testing.T) {
	w, writer, reader := connected(t)
	a, b := writer.node, reader.node
	writer.move(mib)
	for key, data := range a.chunks {
		for !b.arrive(key, data) { // No receipt comes back.
		}
	}
	reader.close()
	w.settle()

	var shown Info
	a.engine.Each(func(info Info) { shown = info })
	if shown.State != HalfClosed || shown.Unsent != 0 {
		t.Errorf("it is %s, with %d bytes unsent", shown.State, shown.Unsent)
	}
}

func TestAWriterAtAFullRingLearnsThatItsReaderHasClosed(t *testing.T) {
	w, writer, reader := connected(t)
	writer.move(nearRing)
	w.settle()
	reader.close()
	w.settle()
	writer.mustBeOpen()

	writer.move(1)
	writer.mustHaveEnded(proto.PeerLost, closedOrderly)
}

func TestASenderThatIsReplacedByItsTwinEnds(t *testing.T) {
	w, writer, _ := connected(t)
	writer.node.client(writer.open)
	w.settle()
	writer.mustHaveEnded(proto.Refused, "another sender")
}

func TestAWriterHearsAtOnceThatItsReaderHasDiedOrFailed(t *testing.T) {
	w, writer, reader := connected(t)
	reader.exit()
	w.settle()
	writer.mustHaveEnded(proto.PeerLost, `rank 1 (reader) on node "b" died`)
	w.mustBeEmpty()

	w, writer, reader = connected(t)
	reader.session.Cancel(proto.Cancel{Op: theOp, Code: proto.Mismatch, Reason: "too large"})
	w.settle()
	reader.mustHaveEnded(proto.Mismatch)
	writer.mustHaveEnded(proto.PeerLost, "has failed: too large")
	w.mustBeEmpty()
}

// eitherEnd runs a test with the writer as the one that stays, and then with the reader.
func eitherEnd(t *testing.T, test func(w *world, stays, goes *client)) {
	w, writer, reader := connected(t)
	test(w, writer, reader)
	w, writer, reader = connected(t)
	test(w, reader, writer)
}

func TestANodeThatIsOutOfReachFailsTheStream(t *testing.T) {
	eitherEnd(t, func(_ *world, stays, goes *client) {
		if !stays.node.watched {
			t.Error("an idle stream would not notice")
		}
		stays.node.lose(errors.New("out of reach for 30s"))
		stays.mustHaveEnded(proto.PeerLost, fmt.Sprintf("on node %q was lost", goes.node.name), "out of reach")
	})
}

func TestAStoppedDaemonIsAwaitedForAsLongAsItAsked(t *testing.T) {
	eitherEnd(t, func(w *world, stays, goes *client) {
		goes.node.stop()
		w.wait(grace)
		stays.node.lose(errors.New("connection refused"))
		w.wait(restartWait - grace - time.Second)
		stays.mustBeOpen()
		w.wait(time.Second)
		stays.mustHaveEnded(proto.PeerLost, "was not back within 2m0s")
	})
}

func TestAClientThatDoesNotReturnToItsNewDaemonIsGivenUp(t *testing.T) {
	eitherEnd(t, func(w *world, stays, goes *client) {
		goes.node.kill()
		goes.node.restart()
		w.wait(grace - time.Second)
		stays.mustBeOpen()
		w.wait(2 * time.Second)
		stays.mustHaveEnded(proto.PeerLost, "was not back within 30s", "the process has")
		w.mustBeEmpty()
	})
}

func TestACallWaitsForItsReceiverButNotForever(t *testing.T) {
	w := newWorld(t, 1)
	early, unanswered := w.nodes[0].call(1), w.nodes[0].call(2)
	astray := w.nodes[0].client(proto.OpenStream{Sends: true, ID: idOf(3), Nonce: 1, Node: "c"})
	w.wait(grace / 2)
	reader := w.nodes[1].listen(1)
	w.wait(grace)

	w.mustCarry(early, reader, 1)
	unanswered.mustHaveEnded(proto.PeerLost, `the receiver on node "b" could not be reached`, "its daemon is up")
	astray.mustHaveEnded(proto.PeerLost, `node "c"`, "one cluster")
}

func TestACallWithNoPathFailsAtOnce(t *testing.T) {
	w := newWorld(t, 1)
	writer := w.nodes[0].call(1)
	w.nodes[0].lose(&link.NoPathError{Outbound: &link.DialError{From: "a", To: "b"}, Inbound: &link.DialError{From: "b", To: "a"}})
	writer.mustHaveEnded(proto.PeerLost, `node "a" cannot dial node "b"`)
}

func TestAnIDAdmitsOneSenderAndOneReceiver(t *testing.T) {
	w, writer, reader := connected(t)
	second, rival := w.nodes[0].call(1), w.nodes[1].listen(1)
	w.settle()
	second.mustHaveEnded(proto.Refused, "another sender")
	rival.mustHaveEnded(proto.Refused, "another receiver")
	w.mustCarry(writer, reader, mib)
}

func TestANodeWhoseNameDoesNotFitTheHandleIsFound(t *testing.T) {
	w := newWorld(t, 1, "a", strings.Repeat("b", 128))
	reader, writer := w.nodes[1].listen(1), w.nodes[0].call(1)
	w.settle()
	w.mustCarry(writer, reader, 100)
}

func TestRingsFollowThePathWithinTheClientsBudget(t *testing.T) {
	for roundTrip, want := range map[time.Duration]int64{0: 4 * mib, 8 * time.Millisecond: 4 * mib, 60 * time.Millisecond: 32 * mib, time.Hour: 64 * mib} {
		if got := ringFor(roundTrip); got != want {
			t.Errorf("%v: %d, want %d", roundTrip, got, want)
		}
	}

	s := newWorld(t, 1).nodes[0].engine.Attach(nil, 1)
	var sizes []int64
	for range MaxClientEnds {
		sizes = append(sizes, s.reserve(&end{}, maxRing))
	}
	if sizes[0] != maxRing || sizes[len(sizes)-1] != minRing || s.ringBytes > ringBudget+MaxClientEnds*minRing {
		t.Errorf("from %d to %d, %d in all", sizes[0], sizes[len(sizes)-1], s.ringBytes)
	}
}

func TestAClientsStreamsAreBounded(t *testing.T) {
	w := newWorld(t, 1)
	c := w.nodes[0].listen(0)
	for op := range uint64(MaxClientEnds) {
		c.mustBeOpen()
		c.must(c.session.Open(proto.OpenStream{Op: 100 + op, ID: fmt.Appendf(nil, "%16d", op)}))
	}
	c.mustHaveEnded(proto.Limit, "4096 streams")
	c.exit()
	w.mustBeEmpty()
}

func TestAnEndKeepsAndShowsLittleOfWhatItsClientSays(t *testing.T) {
	const ends = 64
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	a, before := newWorld(t, 1).nodes[0], heap()
	for range ends {
		c := a.client(proto.OpenStream{Sends: true, ID: idOf(1), Nonce: 1, Node: strings.Repeat("\x1b", mib), Label: strings.Repeat("x", mib)})
		c.open = proto.OpenStream{}
	}
	if kept := heap() - before; kept > ends*mib/4 {
		t.Errorf("%d ends keep %d bytes", ends, kept)
	}
	a.engine.Each(func(info Info) {
		if info.Peer.Node != strings.Repeat("?", proto.NodePrefix) {
			t.Errorf("a status would show %q", info.Peer.Node)
		}
	})
}

func TestAnImpossiblePositionEndsOnlyItsStream(t *testing.T) {
	for _, position := range []int64{100 * mib, 1 << 62} {
		eitherEnd(t, func(w *world, stays, goes *client) {
			goes.publish(position)
			w.settle()
			goes.mustHaveEnded(proto.Failed, "impossible position")
			stays.mustHaveEnded(proto.PeerLost, "was dropped by its daemon")
			w.mustBeEmpty()
		})
	}
}

func TestRequestsThatBreakTheProtocolAreRefused(t *testing.T) {
	w, writer, _ := connected(t)
	listener := w.nodes[1].listen(2)
	for title, err := range map[string]error{
		"the same op":     writer.session.Open(writer.open),
		"a short id":      writer.session.Open(proto.OpenStream{Op: 1, ID: []byte{1}}),
		"a torn record":   writer.session.Open(proto.OpenStream{Op: 1, ID: idOf(3), Record: writer.met.Record[:9]}),
		"an odd size":     writer.session.Open(proto.OpenStream{Op: 1, ID: idOf(3), Record: identity{node: "b", size: 3 * mib}.Append(nil)}),
		"no node":         writer.session.Open(proto.OpenStream{Op: 2, ID: idOf(4), Record: identity{size: mib}.Append(nil)}),
		"an endless node": writer.session.Open(proto.OpenStream{Op: 3, ID: idOf(5), Record: identity{node: strings.Repeat("b", mib), size: mib}.Append(nil)}),
		"a second ring":   writer.session.AttachRing(theOp, writer.adopt),
		"an unasked ring": listener.session.AttachRing(theOp, writer.adopt),
	} {
		if err == nil {
			t.Errorf("%s was taken", title)
		}
	}
}
