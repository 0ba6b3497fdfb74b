package collective

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/region"
	"p2pd/internal/schedule"
	"p2pd/internal/stripe"
	"p2pd/internal/trace"
)

// world is engines and clients whose events happen in a seeded order. Events of one lane keep their order.
type world struct {
	t       testing.TB
	random  *rand.Rand
	lanes   map[any][]func()
	busy    []any
	nodes   map[string]*node
	clients []*client
	inPlace bool     // an all-reduce's output is its input, so its result acknowledges a chunk as a receipt does
	quick   bool     // all is over before any timer is due
	timers  []func() // those that are not due for that reason

	cut    map[[2]string]bool // from which node to which no message gets
	jammed map[[2]string]bool // likewise, no chunk

	sites  []string                   // by rank
	isNear func(from, to string) bool // nil if all are
	moved  map[[2]string]int          // bytes of chunks, by sender and receiver
}

func (w *world) later(lane any, event func()) {
	if lane == nil {
		lane = new(int)
	}
	if len(w.lanes[lane]) == 0 {
		w.busy = append(w.busy, lane)
	}
	w.lanes[lane] = append(w.lanes[lane], event)
}

func (w *world) run() {
	for len(w.busy) > 0 {
		i := w.random.IntN(len(w.busy))
		lane := w.busy[i]
		event := w.lanes[lane][0]
		if w.lanes[lane] = w.lanes[lane][1:]; len(w.lanes[lane]) == 0 {
			w.busy = slices.Delete(w.busy, i, i+1)
			delete(w.lanes, lane)
		}
		event()
	}
}

func (w *world) must(err error) {
	if err != nil {
		w.t.Fatal(err)
	}
}

type loan struct {
	peer string
	key  stripe.Key
}

type node struct {
	*Engine
	flows         *flow.Layer
	world         *world
	name          string
	put, expected map[loan][]byte
	messages      int
}

func (n *node) Send(peer string, msg []byte) {
	msg = bytes.Clone(msg)
	n.messages++
	if n.world.cut[[2]string{n.name, peer}] {
		return
	}
	n.world.later([2]string{n.name, peer}, func() { n.world.must(n.world.nodes[peer].flows.Message(n.name, msg[1:])) })
}

func (n *node) Put(peer string, c stripe.Chunk) {
	out, in, to := loan{peer, c.Key}, loan{n.name, c.Key}, n.world.nodes[peer]
	n.put[out] = c.Data
	if n.world.jammed[[2]string{n.name, peer}] {
		return
	}
	sent := bytes.Clone(c.Data)
	n.world.later(nil, func() {
		var refused bool
		if to.expected[in] == nil && n.put[out] != nil {
			refused = to.flows.Arriving(n.name, c.Key, len(sent))
		}
		if memory := to.expected[in]; memory != nil && n.put[out] != nil {
			delete(to.expected, in)
			n.world.moved[[2]string{n.name, peer}] += len(sent)
			if !bytes.Equal(c.Data, sent) {
				n.world.t.Fatal("a chunk was overwritten before it landed")
			}
			if copy(memory, sent); len(memory) != len(sent) {
				n.world.t.Fatalf("%d bytes came where %d were expected", len(sent), len(memory))
			}
			to.flows.Landed(n.name, c.Key)
		}
		n.world.later(nil, func() {
			if data := n.put[out]; data != nil {
				if delete(n.put, out); !n.world.inPlace && !bytes.Equal(data, sent) {
					n.world.t.Fatal("a chunk was overwritten before its receipt")
				}
				if refused {
					n.flows.Refused(peer, c.Key)
				} else {
					n.flows.Sent(peer, c.Key)
				}
			}
		})
	})
}

func (n *node) Expect(peer string, key stripe.Key, memory []byte) {
	n.expected[loan{peer, key}] = memory
}
func (n *node) Recall(peer string, key stripe.Key) { delete(n.put, loan{peer, key}) }
func (n *node) Revoke(peer string, key stripe.Key) { delete(n.expected, loan{peer, key}) }

// Backlog is sometimes deep.
func (n *node) Backlog(string) int {
	if n.world.random.IntN(20*len(n.world.nodes)) > 0 {
		return 0
	}
	return 2 * crowdedBacklog
}

func (*node) Unreachable(string) error      { return nil }
func (*node) Flush(string)                  {}
func (n *node) Width(string) int            { return 1 << n.world.random.IntN(5) }
func (*node) Window(string, int64) int64    { return 0 }
func (n *node) InFlight(string) int64       { return n.world.random.Int64N(2) << 20 }
func (n *node) BandwidthDelay(string) int64 { return n.world.random.Int64N(2) << 20 }

func (n *node) measuresNear(other string) bool {
	return n.world.isNear == nil || n.world.isNear(n.name, other)
}

func (w *world) Go(work func()) { w.later(nil, work) }

func (w *world) After(_ time.Duration, f func()) {
	if w.quick {
		w.timers = append(w.timers, f)
	} else {
		w.later(nil, f)
	}
}

type client struct {
	world     *world
	rank      *Rank
	regions   *region.Table
	work      []byte
	ops       []*op
	unwritten uint64 // 1 while its socket is full
}

type op struct {
	in, out, atEnd []byte
	saved          []byte
	done           bool
	code           proto.Code
}

// workAreas are shared by all seeds. Their pages exist only once they are used. Further ranks can only call small collectives.
var workAreas [40][proto.WorkSize]byte

func newWorld(t testing.TB, seed uint64, names []string) *world {
	return newWorldOfSites(t, seed, names, make([]string, len(names)))
}

// newWorldOfSites takes each rank's node, and the name of its site.
func newWorldOfSites(t testing.TB, seed uint64, names, sites []string) *world {
	w := &world{t: t, sites: sites, random: rand.New(rand.NewPCG(seed, 1)), lanes: map[any][]func(){}, nodes: map[string]*node{}}
	w.moved = map[[2]string]int{}
	for rank, name := range names {
		if w.nodes[name] == nil {
			n := &node{world: w, name: name, put: map[loan][]byte{}, expected: map[loan][]byte{}}
			n.flows = flow.New(n, flow.DefaultLimits, 0)
			n.Engine, w.nodes[name] = New(n.flows, trace.Counting(), w, n.measuresNear), n
		}
		c := &client{world: w}
		if rank < len(workAreas) {
			c.work = workAreas[rank][:[]int{proto.WorkSize, proto.SmallWorkSize}[w.random.IntN(2)]]
		}
		c.regions = newRegions(w, c.work)
		c.rank, w.clients = w.nodes[name].Attach(c, c.regions).Open(w.nodes[name].tracker.Open(trace.Track{Epoch: 9, Rank: rank}), names, w.sites), append(w.clients, c)
	}
	return w
}

func newRegions(w *world, work []byte) *region.Table {
	regions := region.NewTable(1000)
	use := proto.UseWork
	if len(work) == proto.SmallWorkSize {
		use = proto.UseBank
	}
	if work != nil {
		w.must(regions.Map(proto.Map{Region: 1 << 32, Use: use}, work, nil))
	}
	return regions
}

// ask and the replies travel in lanes of their own, as on a socket.
func (c *client) ask(request func()) { c.world.later(c.rank, request) }

func (*client) Flush()            {}
func (c *client) Queued() uint64  { return 1 }
func (c *client) Written() uint64 { return 1 - c.unwritten }

func (c *client) Stage(id uint64, ticket int64, f proto.Copy) flow.Writer {
	c.world.later(c, func() {
		if o, slot := c.ops[id], c.work[f.Slot:][:f.Length]; f.Drain {
			copy(o.out[f.Offset:], slot)
		} else {
			copy(slot, o.in[f.Offset:])
		}
		c.ask(func() { c.rank.session.Copied(proto.Copied{Op: id, Ticket: ticket}) })
	})
	return c
}

func (c *client) Pull(f proto.Pull) {
	c.world.later(c, func() {
		c.ask(func() { c.world.must(c.rank.session.Push(proto.Push{Op: f.Op, Data: c.ops[f.Op].in})) })
	})
}

func (c *client) Save(f proto.Save) {
	c.ops[f.Op].saved = bytes.Clone(f.Data)
	c.world.later(c, func() {
		c.ask(func() { c.rank.session.Saved(proto.Saved{Op: f.Op}) })
	})
}

func (c *client) Result(f proto.Result) {
	copy(c.ops[f.Op].out, c.ops[f.Op].saved)
	copy(c.ops[f.Op].out, f.Data)
	c.Done(proto.Done{Op: f.Op})
}

func (c *client) Done(f proto.Done) {
	c.world.later(c, func() {
		o := c.ops[f.Op]
		if o.done {
			c.world.t.Fatal("an operation ended twice")
		}
		o.done, o.code, o.atEnd = true, f.Code, bytes.Clone(o.out)
	})
}

func (c *client) post(call proto.Call, in []byte, outSize int) {
	id, o := uint64(len(c.ops)), &op{in: in, out: make([]byte, outSize)}
	if c.world.inPlace && call.Kind == uint8(schedule.AllReduce) {
		o.out = in
	}
	c.ops = append(c.ops, o)
	f := proto.Collective{Op: id, Seq: id + 1, Call: call, Work: proto.Area{Region: 1 << 32}, Data: in}
	if f.Held = c.world.random.IntN(3) == 0; f.Held {
		f.Data = nil
	}
	place := func(number uint64, memory []byte) proto.Place {
		if c.world.random.IntN(3) > 0 {
			return proto.Place{Where: proto.Staged}
		}
		c.world.must(c.regions.Map(proto.Map{Region: number}, memory, nil))
		return proto.Place{Where: proto.Shared, Region: number}
	}
	f.In, f.Out = place(2*id, o.in), place(2*id+1, o.out)
	c.ask(func() { c.world.must(c.rank.Submit(f)) })
}

// postAverage has rank r give i+2r as element i, in int16, whose partial sums are four times as wide.
func (w *world) postAverage(kind schedule.Kind, count, odd int) (want [][]byte) {
	ranks := len(w.clients)
	elements := func(first, count, offset int) (data []byte) {
		for i := range count {
			data = binary.LittleEndian.AppendUint16(data, uint16((first+i)%9973+offset))
		}
		return data
	}
	for rank, c := range w.clients {
		call := proto.Call{Kind: uint8(kind), Reduction: uint8(reduce.Avg), DType: "int16", Element: 2, Size: int64(2 * count)}
		if rank == odd {
			call.Reduction = uint8(reduce.Max)
		}
		in, out := specFor(call).Buffers(rank, ranks)
		c.post(call, elements(0, int(in/2), 2*rank), int(out))
		want = append(want, elements(rank*int(in-call.Size)/2/max(1, ranks-1), int(out/2), ranks-1))
	}
	return want
}

func (w *world) checkNothingIsLeft() {
	for _, n := range w.nodes {
		if len(n.put)+len(n.expected)+n.flows.Open()+int(n.flows.SpareBytes())+n.Stored()+int(n.group(9).held+n.group(9).crossing)+n.group(9).live != 0 {
			w.t.Fatalf("node %s is left with %d loans and %d bytes", n.name, len(n.put)+len(n.expected), n.Stored())
		}
	}
	for rank, c := range w.clients {
		if pending, queued := c.rank.stream.Counts(); pending != 0 || queued != 0 {
			w.t.Fatalf("rank %d still counts %d operations, %d of them queued", rank, pending, queued)
		}
	}
	for _, c := range w.clients {
		if work := c.regions.Work(proto.Area{Region: 1 << 32}); work != nil && work.Free() != int64(len(c.work)) {
			w.t.Fatalf("a work area has only %d bytes free", work.Free())
		}
	}
}

func TestResultsAreExactOrAnErrorWhateverTheOrderOfEvents(t *testing.T) {
	seen := map[string]int{}
	for seed := range uint64(450) {
		random := rand.New(rand.NewPCG(seed, 0))
		nodes, largest := 1+random.IntN(4), 60_000
		switch {
		case seed%31 == 0: // a tree of votes, and a ring
			nodes, largest = 18, 500_000
		case seed%7 == 0: // two levels of votes
			nodes, largest = 17+random.IntN(20), 20_000
		}
		var names []string
		for rank := range nodes + random.IntN(4) {
			names = append(names, fmt.Sprint(rank%nodes))
		}
		w := newWorld(t, seed, names)
		w.inPlace = seed >= 300
		var wants [][][]byte
		var disputed []bool
		for range 1 + random.IntN(5) {
			kind, count, odd := schedule.AllReduce+schedule.Kind(random.IntN(3)), []int{3, 2000, largest}[random.IntN(3)], random.IntN(8*len(names))
			if kind == schedule.ReduceScatter {
				count = count/len(names) + 1
			}
			wants, disputed = append(wants, w.postAverage(kind, count, odd)), append(disputed, odd < len(names) && len(names) > 1)
			if odd < len(names) && len(names) == 1 {
				wants[len(wants)-1][0] = w.clients[0].ops[len(wants)-1].in
			}
		}
		cancels := seed % 3
		for range cancels {
			c, id := w.clients[random.IntN(len(names))], random.Uint64N(uint64(len(wants)))
			for range random.IntN(1 << random.IntN(8)) {
				c.ask(func() {})
			}
			c.ask(func() { c.rank.session.Cancel(proto.Cancel{Op: id, Code: proto.Cancelled}) })
		}
		w.run()
		w.checkNothingIsLeft()
		for id, want := range wants {
			codes := map[bool]bool{}
			for rank, c := range w.clients {
				o := c.ops[id]
				codes[o.code == proto.OK] = true
				seen[o.code.String()]++
				switch {
				case !o.done || !bytes.Equal(o.out, o.atEnd):
					t.Fatalf("seed %d: collective %d of rank %d never ended, or its output changed afterwards", seed, id, rank)
				case o.code == proto.OK && (disputed[id] || !bytes.Equal(o.out, want[rank])):
					t.Fatalf("seed %d: collective %d of rank %d is wrong", seed, id, rank)
				case cancels == 0 && o.code != map[bool]proto.Code{true: proto.Mismatch}[disputed[id]]:
					t.Fatalf("seed %d: collective %d of rank %d ended with %v", seed, id, rank, o.code)
				}
			}
			for _, n := range w.nodes {
				if len(codes) == 2 && n.group(9).fault == nil {
					t.Fatalf("seed %d: ranks differ on collective %d, but the group goes on", seed, id)
				}
			}
			if len(codes) == 2 {
				seen["split"]++
			}
		}
	}
	for _, outcome := range []string{"ok", "mismatch", "cancelled", "aborted", "split"} {
		if seen[outcome] == 0 {
			t.Errorf("no seed led to %q: %v", outcome, seen)
		}
	}
}

func TestMoreThanAWorkAreaHoldsAndMoreThanMayBeLiveAllEnd(t *testing.T) {
	w := newWorld(t, 1, []string{"a", "b", "a"})
	wants := [][][]byte{w.postAverage(schedule.AllReduce, 12<<20, -1)}
	for range 2 * maxLive {
		wants = append(wants, w.postAverage(schedule.ReduceScatter, 9000, -1))
	}
	w.run()
	w.checkResults(wants)
}

func (w *world) checkResults(wants [][][]byte) {
	w.checkNothingIsLeft()
	for id, want := range wants {
		for rank, c := range w.clients {
			if !bytes.Equal(c.ops[id].atEnd, want[rank]) {
				w.t.Fatalf("collective %d of rank %d ended with %v", id, rank, c.ops[id].code)
			}
		}
	}
}

// Collectives of different sizes follow each other, so that each finds the work areas in pieces.
func TestSmallWorkAreasBesideLargeOnesFinishCollectivesThatFillThem(t *testing.T) {
	if proto.SmallWorkSize != schedule.MinMemory {
		t.Fatal("a small work area is not what the plans need")
	}
	for seed, names := range [][]string{{"a", "b", "a", "b"}, {"a", "b", "c", "d", "a"}, strings.Split("abcdefghijklmnopqr", "")} {
		w := newWorld(t, uint64(seed), names)
		var wants [][][]byte
		for _, kind := range []schedule.Kind{schedule.ReduceScatter, schedule.AllReduce, schedule.Reduce} {
			for _, count := range []int{350_000, 8 << 20 / len(names)} {
				if kind == schedule.ReduceScatter {
					count /= len(names)
				}
				wants = append(wants, w.postAverage(kind, count, -1))
			}
		}
		w.run()
		w.checkResults(wants)
	}
}

func TestARankThatRunsAheadWithoutBoundFailsItsGroup(t *testing.T) {
	w := newWorld(t, 1, []string{"a", "b"})
	c, data := w.clients[0], make([]byte, proto.MaxInline)
	for id := range uint64(maxGroupStore / proto.MaxInline) {
		c.ops = append(c.ops, &op{})
		call := proto.Call{Kind: uint8(schedule.Broadcast), Element: 1, Size: proto.MaxInline}
		w.must(c.rank.Submit(proto.Collective{Op: id, Seq: id + 1, Call: call, Data: data}))
	}
	if w.run(); c.ops[0].code != proto.Limit {
		t.Fatalf("it ended with %v", c.ops[0].code)
	}
	w.checkNothingIsLeft()
}

func TestMalformedCallsAreRefused(t *testing.T) {
	for name, change := range map[string]func(*proto.Collective){
		"kind":       func(f *proto.Collective) { f.Kind = 99 },
		"root":       func(f *proto.Collective) { f.Root = 2 },
		"reduction":  func(f *proto.Collective) { f.Reduction = uint8(reduce.Xor) },
		"element":    func(f *proto.Collective) { f.Element = 2 },
		"blocks":     func(f *proto.Collective) { f.Blocks = []int64{4} },
		"negative":   func(f *proto.Collective) { f.Blocks = []int64{12, -4} },
		"short data": func(f *proto.Collective) { f.Data = f.Data[1:] },
		"no work":    func(f *proto.Collective) { f.Size = 1 << 20 },
		"number":     func(f *proto.Collective) { f.Seq = 0 },
		"":           func(*proto.Collective) {},
	} {
		call := proto.Call{Kind: uint8(schedule.ReduceScatter), Reduction: uint8(reduce.Sum), DType: "float32", Element: 4, Size: 4}
		f := proto.Collective{Seq: 1, Call: call, Data: make([]byte, 8)}
		change(&f)
		if err := newWorld(t, 1, []string{"a", "b"}).clients[0].rank.Submit(f); (err == nil) != (name == "") {
			t.Errorf("%q gave %v", name, err)
		}
	}
}

func FuzzMessages(f *testing.F) {
	call := proto.Call{Kind: uint8(schedule.AllReduce), Reduction: uint8(reduce.Avg), DType: "int16", Element: 2, Size: 6}
	voted := message{kind: kindVote, epoch: 9, seq: 1, vote: vote{call: call, carried: true, payload: make([]byte, 6), latest: 1}}
	f.Add([]byte(voted.Append(nil)), []byte(message{kind: kindFail, epoch: 9, seq: 1, failure: failure{code: proto.Aborted, reason: "why"}}.Append(nil)))
	voted.carried = false
	f.Add([]byte(voted.Append(nil)), []byte(message{kind: kindRecorded, epoch: 9, seq: 1}.Append(nil)))
	// Skipping so far ahead must not take a step for each collective.
	f.Add([]byte(message{kind: kindProgress, epoch: 9, seq: 1 << 60}.Append(nil)), []byte(voted.Append(nil)))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		w := newWorld(t, 1, []string{"a", "b"})
		a, rank := w.nodes["a"], w.clients[0].rank
		w.clients[0].ops = []*op{{}}
		w.must(rank.Submit(proto.Collective{Seq: 1, Call: call, Data: make([]byte, 6)}))
		_, _ = a.handle(flow.Message{Node: "b", Body: first}), a.handle(flow.Message{Node: "b", Body: second})
		rank.Waiting(0)
		if rank.Close("", ""); len(a.put)+len(a.expected)+len(rank.session.calls)+a.Stored() != 0 {
			t.Fatal("something is left")
		}
	})
}
