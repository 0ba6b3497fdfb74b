package simulation

import (
	"flag"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"p2pd/chunk"
	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/region"
)

var (
	first = flag.Uint64("first", 0, "the first seed")
	seeds = flag.Uint64("seeds", 400, "how many seeds to run")
)

const (
	maxRanks = 4
	period   = 300 * time.Millisecond // in which operations and faults begin
)

var noise = func() []byte {
	p := make([]byte, 13<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	return p
}()

func simulate(seed uint64, ignoreEvictions bool) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0), seen: map[string]int{}, ignoreEvictions: ignoreEvictions}
	w.geography = newGeography(seed)
	w.limits = chunk.Limits{Min: 4 << 10, Max: 16 << 10}
	messages, largest := 4+w.IntN(20), 200<<10
	w.flowLimits = w.scaledFlowLimits()
	if w.oneIn(50) { // more than staging holds
		w.flowLimits = flow.DefaultLimits
		w.limits, messages, largest = chunk.Limits{Min: 256 << 10, Max: 1 << 20}, 4, 12<<20
	}
	w.addNodes(1 + w.IntN(3))
	for rank, size := 0, 2+w.IntN(maxRanks-1); rank < size; rank++ {
		w.addClient(rank, size)
	}
	w.after(w.within(5*time.Millisecond), w.anyBundle().breakControl)
	w.settle()
	for _, c := range w.clients {
		if !c.formed {
			w.violate("rank %d never saw the group form", c.rank)
			return w
		}
	}

	calm := w.oneIn(3) // only links fail, so every operation must succeed
	for range messages {
		w.planMessage(largest, calm)
	}
	w.planCollectives(calm)
	w.planFetches(calm)
	w.planLinkFaults()
	if !calm && w.oneIn(3) {
		w.after(w.within(period), w.clients[w.IntN(len(w.clients))].die)
	}
	w.settle()
	w.checkNothingIsStuck(calm)
	for _, c := range w.clients {
		for _, o := range c.ops {
			c.cancel(o)
		}
	}
	w.settle()
	w.checkOutcomes()
	w.checkFetches(calm)
	w.checkNothingIsLeft()
	return w
}

// scaledFlowLimits makes windows, credit and spare buffers run out with small payloads.
func (w *world) scaledFlowLimits() flow.Limits {
	chunks := func(most int64) int64 { return w.limits.Max * w.Int64N(most) }
	return flow.Limits{
		Spare: chunks(40), OwnerSpare: chunks(12), UnannouncedSpare: chunks(6),
		MinWindow: 1 + chunks(4), MaxWindow: 4*w.limits.Max + chunks(8), MaxEarly: chunks(8),
		CreditBatch: 1 + chunks(4), MaxUndrained: chunks(4),
	}
}

func (w *world) anyBundle() *bundle {
	return w.nodes[w.IntN(len(w.nodes))].bundles[w.nodes[w.IntN(len(w.nodes))].name]
}

func (w *world) planMessage(largest int, calm bool) {
	from, to := w.clients[w.IntN(len(w.clients))], w.clients[w.IntN(len(w.clients))]
	size, tag := w.IntN(largest), int64(w.IntN(3))
	if w.oneIn(3) {
		size = w.IntN(3)
	}
	send := &op{isSend: true, peer: to.rank, tag: tag, data: noise[w.IntN(len(noise)-size):][:size], where: proto.Where(1 + w.IntN(2))}
	if size == 0 || size <= proto.MaxInline && !w.oneIn(3) {
		send.where = proto.Inline
	}
	recv := &op{peer: from.rank, tag: tag, data: send.data, where: proto.Where(1 + w.IntN(2))}
	// In a calm run one tag is always received from any source, so that no receive takes another's only message.
	if tag == 0 || !calm && w.oneIn(4) {
		recv.peer = proto.AnySource
	}
	start := w.within(period)
	for i, o := range []*op{send, recv} {
		c, at := []*client{from, to}[i], start+w.within(20*time.Millisecond)
		w.after(at, func() { c.post(o) })
		if !calm && w.oneIn(4) {
			w.after(at+w.within(30*time.Millisecond), func() { c.cancel(o) })
		}
	}
}

func (w *world) planLinkFaults() {
	for range w.IntN(30) {
		b := w.anyBundle()
		w.after(w.within(period), func() {
			switch kind := w.IntN(3); {
			case kind == 0:
				b.breakControl()
			case len(b.links) == 0:
			case kind == 1:
				b.links[w.IntN(len(b.links))].stall()
			default:
				b.links[w.IntN(len(b.links))].reset()
			}
		})
	}
}

// checkNothingIsStuck holds that an operation is left waiting only if it has no partner, and might yet get one.
func (w *world) checkNothingIsStuck(calm bool) {
	for _, c := range w.clients {
		for _, o := range c.ops {
			if calm && (!o.done || o.code != proto.OK) {
				w.violate("only links failed, but %v did not succeed", o)
			}
			if c.dead || o.done {
				continue
			}
			if o.call != nil || o.cancelled || o.matched != nil || o.peer != proto.AnySource && w.clients[o.peer].dead {
				w.violate("%v is stuck", o)
			}
			if !o.isSend {
				continue
			}
			for _, recv := range w.clients[o.peer].ops {
				if !recv.isSend && recv.call == nil && !recv.done && recv.tag == o.tag && (recv.peer == c.rank || recv.peer == proto.AnySource) {
					w.violate("%v and %v fit, but were not matched", o, recv)
				}
			}
		}
	}
}

func (w *world) checkOutcomes() {
	for _, c := range w.clients {
		last := map[[2]int64]uint64{}
		for _, o := range c.ops {
			w.seen[o.code.String()]++
			send := o.matched
			if !o.done && !c.dead {
				w.violate("%v never ended", o)
			}
			if o.isSend && o.code == proto.Aborted {
				w.checkAbortHadCause(o)
			}
			if send == nil {
				continue
			}
			line := [2]int64{int64(send.client.rank), send.tag}
			if send.seq <= last[line] || send.tag != o.tag || o.peer != proto.AnySource && o.peer != send.client.rank {
				w.violate("%v got %v out of order, twice or by mistake", o, send)
			}
			last[line] = send.seq
			if o.done && (o.code == proto.OK) != (send.code == proto.OK) && !send.client.dead && !send.abandoned {
				w.violate("%v and %v ended differently", o, send)
			}
		}
	}
}

// checkAbortHadCause holds that a receive which is cancelled before the match consumes nothing.
func (w *world) checkAbortHadCause(send *op) {
	receiver := w.clients[send.peer]
	for _, o := range receiver.ops {
		if o.matched == send && o.cancelled {
			return
		}
	}
	if !receiver.dead {
		w.violate("%v was aborted, but no receive that had matched it was cancelled", send)
	}
}

func (w *world) checkNothingIsLeft() {
	for _, c := range w.clients {
		if pending, queued := c.stream.Counts(); pending != 0 || queued != 0 || c.stream.Age() != 0 {
			w.violate("rank %d still counts %d operations, %d of them queued", c.rank, pending, queued)
		}
		for _, pool := range []*region.Pool{c.regions.Staging(proto.UseSendStaging), c.regions.Staging(proto.UseRecvStaging), c.regions.Work(proto.Area{Region: workRegion})} {
			if pool.Free() != int64(len(pool.Memory)) {
				w.violate("rank %d has slots in use", c.rank)
			}
		}
	}
	for _, n := range w.nodes {
		// A collective that has failed waits for every rank of its node to call it, or for the group to close.
		stored := n.engine.Stored()
		if !slices.ContainsFunc(w.clients, func(c *client) bool { return c.dead && c.node == n }) {
			stored += n.collectives.Stored()
		}
		if stored != 0 {
			w.violate("%s still counts %d bytes of operations", n.name, stored)
		}
		if n.flows.Open() != 0 || n.flows.SpareBytes() != 0 {
			w.violate("%s still has %d flows, and %d bytes of spare buffers", n.name, n.flows.Open(), n.flows.SpareBytes())
		}
		for _, b := range n.bundles {
			if _, waiting := b.control.Waiting(); waiting || b.scheduler.Len() > 0 || b.landing.Len() > 0 {
				w.violate("a bundle of %s still holds messages or chunks", n.name)
			}
		}
	}
}

func TestPromisesHoldThroughFaults(t *testing.T) {
	seen := map[string]int{}
	for seed := *first; seed < *first+*seeds; seed++ {
		w := simulate(seed, false)
		if w.violation != nil {
			t.Fatalf("seed %d: %v", seed, w.violation)
		}
		for what, count := range w.seen {
			seen[what] += count
		}
	}
	t.Log(seen)
	for _, what := range slices.Concat(fetchCoverage, []string{"ok", "cancelled", "aborted", "peer_lost", "resent chunk", "chunk ahead of its memory", "refused chunk", "held receipt", "collective", "carried collective", "late half-chunk", "lost control frame", "replayed control frame"}) {
		if *seeds >= 100 && seen[what] == 0 {
			t.Errorf("no seed came across %q", what)
		}
	}
}

func TestASeedAlwaysRunsTheSameWay(t *testing.T) {
	for seed := range uint64(20) {
		if a, b := simulate(seed, false), simulate(seed, false); !a.now.Equal(b.now) || a.posted != b.posted || !maps.Equal(a.seen, b.seen) {
			t.Fatalf("seed %d ran in two ways", seed)
		}
	}
}

func TestAPlantedBugIsFound(t *testing.T) {
	for seed := range uint64(100) {
		if w := simulate(seed, true); w.violation != nil {
			t.Logf("seed %d: %v", seed, w.violation)
			return
		}
	}
	t.Fatal("links that ignore evictions went unnoticed")
}
