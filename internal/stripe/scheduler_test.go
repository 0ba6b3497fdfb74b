package stripe

import (
	"slices"
	"testing"
	"time"
)

const testChunk = 1 << 20

var testData = make([]byte, testChunk)

// wire is a link that takes a fixed time per byte. At a rate of 0 it is silent.
type wire struct {
	lane     *Lane
	rate     float64
	progress float64
	queue    []Attempt
	carried  int
}

func (*wire) Wake()  {}
func (*wire) Evict() {}

type rig struct {
	Scheduler
	now   time.Time
	wires []*wire
	last  uint64
	order []uint64 // the transfers of chunks, as they settled
}

func newRig(rates ...float64) *rig {
	r := &rig{now: time.Unix(1e9, 0)}
	for _, rate := range rates {
		w := &wire{rate: rate}
		w.lane = r.AddLane(r.now, w, 100*time.Microsecond, &Path{})
		r.wires = append(r.wires, w)
	}
	return r
}

func (r *rig) put(flow uint64, chunks int64) {
	r.last++
	for i := range chunks {
		r.Put(r.now, Chunk{Key: Key{r.last, i * testChunk}, Data: testData, Share: flow, Behind: (chunks - i - 1) * testChunk})
	}
}

func (r *rig) resent() (chunks int64) {
	for _, w := range r.wires {
		chunks += w.lane.Resent
	}
	return chunks
}

// drain returns the seconds until every chunk has settled.
func (r *rig) drain(t *testing.T, each func(elapsed time.Duration)) float64 {
	const step = 100 * time.Microsecond
	start := r.now
	for ; r.Len() > 0; r.now = r.now.Add(step) {
		if r.now.Sub(start) > time.Minute {
			t.Fatal("the transfer is stuck")
		}
		if each != nil {
			each(r.now.Sub(start))
		}
		r.Tick(r.now)
		for _, w := range r.wires {
			if attempt, ok := r.Next(r.now, w.lane); ok {
				w.queue = append(w.queue, attempt)
			}
			if len(w.queue) == 0 {
				continue
			}
			if w.progress += w.rate * step.Seconds(); w.progress >= testChunk {
				w.progress, w.queue, w.carried = w.progress-testChunk, w.queue[1:], w.carried+1
				results, _ := r.Answer(r.now, w.lane, Receipt{Number: uint64(w.carried)}, nil)
				for _, result := range results {
					r.order = append(r.order, result.Flow)
				}
			}
		}
	}
	return r.now.Sub(start).Seconds()
}

func TestUnevenLinksAreAllFilled(t *testing.T) {
	r := newRig(250e6, 125e6, 62e6)
	r.put(0, 256)
	if took, ideal := r.drain(t, nil), 256*testChunk/437e6; took > 1.03*ideal || r.resent() > 0 {
		t.Fatalf("took %.3f s where %.3f is possible, and resent %d chunks", took, ideal, r.resent())
	}
}

func TestASlowLinkNeverSlowsATransfer(t *testing.T) {
	for _, slow := range []float64{0, 1e5, 1.25e6, 1e7, 5e7} {
		with, without := newRig(250e6, 125e6, slow), newRig(250e6, 125e6)
		for _, chunks := range []int64{256, 256, 3, 8, 1, 20, 256, 64} {
			with.put(0, chunks)
			without.put(0, chunks)
			if a, b := with.drain(t, nil), without.drain(t, nil); a > b*1.01+0.001 {
				t.Errorf("%d chunks took %.4f s with a link of %g B/s, and %.4f s without it", chunks, a, slow, b)
			}
		}
	}
}

func TestChunksOfASilentLinkGoElsewhereAndItIsUsedAgainWhenItHeals(t *testing.T) {
	r := newRig(250e6, 125e6)
	r.put(0, 512)
	var before int
	r.drain(t, func(elapsed time.Duration) {
		switch elapsed {
		case 200 * time.Millisecond:
			r.wires[0].rate, before = 0, r.wires[0].carried
		case 300 * time.Millisecond:
			if r.resent() != minFlights {
				t.Fatalf("%d chunks were resent, want the %d that were in flight", r.resent(), minFlights)
			}
		case time.Second:
			r.wires[0].rate = 250e6
		}
	})
	if len(r.order) != 512 || r.wires[0].carried < before+150 {
		t.Fatalf("%d chunks settled; the healed link carried %d", len(r.order), r.wires[0].carried-before)
	}
}

func TestALinkThatWasSlowIsFoundToBeFastAgainEvenBySmallTransfers(t *testing.T) {
	r := newRig(2e6, 125e6)
	send := func(transfers int) (carried int) {
		before := r.wires[0].carried
		for range transfers {
			r.put(0, 4)
			r.drain(t, nil)
		}
		return r.wires[0].carried - before
	}
	slow := send(100)
	r.wires[0].rate = 250e6
	if fast := send(100); slow > 8 || fast < 150 {
		t.Fatalf("of 400 chunks it carried %d while slow, and %d afterwards", slow, fast)
	}
}

func TestLinksThatAreAllSlowCarryNothingTwice(t *testing.T) {
	r := newRig(2e5, 2.1e5, 2.2e5, 2.3e5)
	r.put(0, 8)
	if r.drain(t, nil); r.resent() > 0 {
		t.Fatalf("%d chunks were resent", r.resent())
	}
}

func TestFlowsShareTheLinksEqually(t *testing.T) {
	r := newRig(100e6, 100e6)
	r.put(7, 200)
	r.put(8, 20)
	r.drain(t, nil)
	slices.Reverse(r.order)
	if finished := len(r.order) - slices.Index(r.order, 2); finished > 46 {
		t.Fatalf("20 chunks beside another flow were done after %d", finished)
	}
}

func TestAReceiptForNothingIsAnError(t *testing.T) {
	r := newRig(1)
	if _, err := r.Answer(r.now, r.wires[0].lane, Receipt{Number: 1}, nil); err == nil {
		t.Fatal("it was accepted")
	}
}

func TestAnIdleLaneGetsNoTailChunkWhileItsPathIsFull(t *testing.T) {
	r := &rig{now: time.Unix(1e9, 0)}
	slow, fast := &Path{}, &Path{}
	for i, path := range []*Path{slow, slow, fast} {
		w := &wire{rate: []float64{100e6, 100e6, 150e6}[i]}
		w.lane = r.AddLane(r.now, w, 100*time.Microsecond, path)
		r.wires = append(r.wires, w)
	}
	// Each lane is measured alone, when it has its path to itself.
	for _, w := range r.wires {
		for _, other := range r.wires {
			other.lane.retired = other != w
		}
		r.put(0, 1)
		r.drain(t, nil)
	}
	for _, w := range r.wires {
		w.lane.retired = false
	}

	r.put(0, 3)
	onSlow, onFast := r.wires[0].lane.load+r.wires[1].lane.load, r.wires[2].lane.load
	if onSlow != testChunk || onFast != 2*testChunk {
		t.Fatalf("the slow path has %d bytes, and the fast one %d", onSlow, onFast)
	}
}
