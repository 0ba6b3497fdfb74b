package schedule

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

// value stands for a chunk: the sum of some ranks' inputs at one offset. Each rank is a large number, so sums tell sets apart.
type value struct {
	ranks        uint64
	count        int
	offset, size int64
	partial      bool
	hops         int
}

func weight(rank int) uint64 { return rand.NewPCG(uint64(rank), 1).Uint64() }

type write struct {
	at int64
	value
}

type outcome struct {
	written [][]write        // by rank
	sent    []int64          // by node
	between map[[2]int]int64 // by sender and receiver
	hops    int
}

// simulate steps every node's plan level by level, and holds the package's rules.
func simulate(t *testing.T, spec Spec, p *Placement, plan func(node int) Plan) outcome {
	t.Helper()
	o := outcome{written: make([][]write, len(p.NodeOf)), sent: make([]int64, len(p.Ranks)), between: map[[2]int]int64{}}
	plans, levels := make([]Plan, len(p.Ranks)), 0
	for node := range plans {
		plans[node] = plan(node)
		levels = max(levels, plans[node].Levels)
	}
	var arriving map[[2]int][]value
	var steps []Step
	unsent := make([]int64, len(plans)) // by node: the results that it has sent at the last level
	for level := range levels + 1 {
		leaving := map[[2]int][]value{}
		for node, plan := range plans {
			if steps = steps[:0]; level < plan.Levels {
				steps = plan.Level(steps, level)
			}
			if plan.LeastCrossing > 0 && 2*int64(len(steps))*plan.Slot > plan.LeastCrossing {
				t.Fatalf("node %d, level %d: two levels of %d steps do not fit the least window", node, level, len(steps))
			}
			earlier := unsent[node]
			unsent[node] = 0
			for _, step := range steps {
				buffers := earlier + unsent[node]
				v := value{size: step.Size, partial: step.Partial}
				for i, in := range step.In {
					part := value{ranks: weight(in.Index), count: 1, offset: in.Offset, size: step.Size}
					if path := [2]int{in.Index, node}; !in.Local && len(arriving[path]) > 0 {
						part, arriving[path] = arriving[path][0], arriving[path][1:]
						buffers++
					} else if !in.Local || p.NodeOf[in.Index] != node {
						t.Fatalf("node %d, level %d: input %+v is not there", node, level, in)
					}
					if part.size != step.Size || part.partial != in.Partial || i > 0 && part.offset != v.offset {
						t.Fatalf("node %d, level %d: %+v does not fit %+v", node, level, part, step)
					}
					v.ranks, v.count, v.offset, v.hops = v.ranks+part.ranks, v.count+part.count, part.offset, max(v.hops, part.hops)
				}
				if v.partial && v.count == 1 || !v.partial && v.count > 1 && v.count < len(p.NodeOf) {
					t.Fatalf("node %d, level %d: a sum of %d ranks is rounded, or one rank is widened", node, level, v.count)
				}
				if slices.ContainsFunc(step.In, func(e End) bool { return e.Local }) {
					buffers++
				}
				if step.Computes() || step.In[0].Local && slices.ContainsFunc(step.Out, func(e End) bool { return e.Local }) {
					buffers++
				}
				if plan.Slot > 0 && (v.size*int64(max(spec.Widening, 1)) > plan.Slot || buffers*plan.Slot > MinMemory) {
					t.Fatalf("node %d, level %d: %d buffers of %d bytes, for a piece of %d", node, level, buffers, plan.Slot, v.size)
				}
				o.pass(spec, node, v, step.Out, leaving)
				if slices.ContainsFunc(step.Out, func(e End) bool { return !e.Local }) {
					unsent[node]++
				}
			}
		}
		for path, left := range arriving {
			if len(left) > 0 {
				t.Fatalf("level %d: %d chunks on %v were not received", level, len(left), path)
			}
		}
		arriving = leaving
	}
	return o
}

func (o *outcome) pass(spec Spec, node int, v value, to []End, leaving map[[2]int][]value) {
	for _, out := range to {
		if out.Local {
			o.written[out.Index], o.hops = append(o.written[out.Index], write{out.Offset, v}), max(o.hops, v.hops)
			continue
		}
		path, sent := [2]int{node, out.Index}, v
		if out.Index != node {
			sent.hops++
			bytes := v.size
			if v.partial {
				bytes *= int64(max(spec.Widening, 1))
			}
			o.sent[node] += bytes
			o.between[path] += bytes
		}
		leaving[path] = append(leaving[path], sent)
	}
}

// expected lists what a rank's output must hold, end to end, by the definitions of the collectives.
func expected(spec Spec, rank, ranks int) (parts []value) {
	var all uint64
	var own int64
	for other := range ranks {
		if all += weight(other); other < rank {
			own += spec.block(other)
		}
	}
	switch kind := spec.Kind; {
	case kind == AllReduce, kind == Reduce && rank == spec.Root:
		return []value{{ranks: all, size: spec.Size}}
	case kind == ReduceScatter:
		return []value{{ranks: all, offset: own, size: spec.block(rank)}}
	case kind == Broadcast && rank != spec.Root:
		return []value{{ranks: weight(spec.Root), size: spec.Size}}
	case kind == Scatter:
		return []value{{ranks: weight(spec.Root), offset: own, size: spec.block(rank)}}
	case kind == AllGather, kind == Gather && rank == spec.Root:
		for src := range ranks {
			parts = append(parts, value{ranks: weight(src), size: spec.block(src)})
		}
	case kind == AllToAll:
		for src := range ranks {
			parts = append(parts, value{ranks: weight(src), offset: sum(spec.Sends[src][:rank]), size: spec.Sends[src][rank]})
		}
	}
	return parts
}

func (o outcome) check(t *testing.T, spec Spec) {
	t.Helper()
	for rank, writes := range o.written {
		slices.SortFunc(writes, func(a, b write) int { return cmp.Compare(a.at, b.at) })
		var at int64
		for _, want := range expected(spec, rank, len(o.written)) {
			for start := at; at < start+want.size; at, writes = at+writes[0].size, writes[1:] {
				if len(writes) == 0 || writes[0].at != at || writes[0].partial || writes[0].ranks != want.ranks ||
					writes[0].offset != want.offset+at-start || at+writes[0].size > start+want.size {
					t.Fatalf("rank %d's output is wrong at %d", rank, at)
				}
			}
		}
		if _, out := spec.Buffers(rank, len(o.written)); len(writes) > 0 || at != out {
			t.Fatalf("rank %d's output of %d bytes got %d, and %d more writes", rank, out, at, len(writes))
		}
	}
}

func place(nodes, each int) *Placement {
	var names []string
	for rank := range nodes * each {
		names = append(names, fmt.Sprint(rank/each))
	}
	return Place(names)
}

func bulk(t *testing.T, spec Spec, p *Placement) outcome {
	t.Helper()
	o := simulate(t, spec, p, func(node int) Plan { return Bulk(spec, p, node) })
	o.check(t, spec)
	return o
}

func matrix(ranks int, size func() int64) (sends, receives map[int][]int64) {
	sends, receives = map[int][]int64{}, map[int][]int64{}
	for src := range ranks {
		for dst := range ranks {
			n := size()
			sends[src], receives[dst] = append(sends[src], n), append(receives[dst], n)
		}
	}
	return sends, receives
}

func TestEveryCollectiveIsRightForAnyPlacementAndSizes(t *testing.T) {
	for seed := range uint64(600) {
		random := rand.New(rand.NewPCG(seed, 0))
		nodes, names := 1+random.IntN([]int{4, 40}[seed%2]), []string{}
		for range 1 + random.IntN(2*nodes) {
			names = append(names, fmt.Sprint(random.IntN(nodes)))
		}
		scale := []int64{3, 9000, 200_000, 2 << 20}[random.IntN(4)]
		size := func() int64 { return 4 * random.Int64N(scale) * min(1, random.Int64N(5)) }
		p, spec := Place(names), Spec{Kind: Kind(1 + seed/2%9), Root: random.IntN(len(names)), Size: size()}
		spec.Width = int(seed % (MaxWidth + 1))
		spec.Sends, spec.Receives = matrix(len(names), size)
		if spec.Kind.Reduces() {
			spec.Widening = 1 << random.IntN(4)
		}
		if spec.Kind.Blocked() && random.IntN(2) == 0 {
			spec.Blocks = spec.Sends[0]
		}
		t.Run(fmt.Sprint(seed, spec.Kind), func(t *testing.T) {
			bulk(t, spec, p)
			eager := simulate(t, spec, p, func(node int) Plan { return Carried(spec, p, node) })
			if eager.check(t, spec); eager.hops > 1 {
				t.Fatalf("an eager plan took %d hops", eager.hops)
			}
		})
	}
}

func TestLargeTensorsCostTheLeastBytesAndSmallOnesFewHops(t *testing.T) {
	for _, n := range []int64{2, 3, 16, 17, 100, 256} {
		const block = 256 << 10
		p, whole, ring := place(int(n), 1), n*block, int64(1)
		if n > maxDirect {
			ring = n - 1
		}
		evenly := Spec{Kind: AllToAll}
		evenly.Sends, evenly.Receives = matrix(int(n), func() int64 { return block })
		for _, c := range []struct {
			spec        Spec
			bytes, hops int64
		}{
			{Spec{Kind: AllReduce, Size: whole}, 2 * (n - 1) * block, 2 * ring},
			{Spec{Kind: ReduceScatter, Size: block}, (n - 1) * block, ring},
			{Spec{Kind: AllGather, Size: block}, (n - 1) * block, ring},
			{Spec{Kind: Reduce, Size: whole, Root: 1}, whole, n - 1},
			{Spec{Kind: Broadcast, Size: whole, Root: 1}, whole, n - 1},
			{Spec{Kind: Gather, Size: block}, block, 1},
			{Spec{Kind: Scatter, Size: block}, (n - 1) * block, 1},
			{evenly, (n - 1) * block, 1},
		} {
			if o := bulk(t, c.spec, p); slices.Max(o.sent) != c.bytes || int64(o.hops) != c.hops {
				t.Errorf("%v on %d nodes: %d bytes from one node in %d hops, want %d in %d", c.spec.Kind, n, slices.Max(o.sent), o.hops, c.bytes, c.hops)
			}
		}
		for kind, hops := range map[Kind]int{AllReduce: 16, Reduce: 8, Broadcast: 8, ReduceScatter: 1, AllGather: 1} {
			spec := Spec{Kind: kind, Size: 100_000}
			if kind.Blocked() {
				spec.Size = 4000
			}
			if o := bulk(t, spec, p); o.hops > hops {
				t.Errorf("a small %v on %d nodes took %d hops", kind, n, o.hops)
			}
		}
	}
}

func TestNetworkBytesDoNotGrowWithRanksPerNode(t *testing.T) {
	for _, nodes := range []int{2, 5, 20} {
		for _, kind := range []Kind{AllReduce, Reduce, ReduceScatter, Broadcast, AllGather} {
			sent := func(each int) int64 {
				spec := Spec{Kind: kind, Size: int64(nodes) << 22}
				if kind.Blocked() {
					spec.Size /= int64(nodes * each)
				}
				return sum(bulk(t, spec, place(nodes, each)).sent)
			}
			if one, eight := sent(1), sent(8); one != eight {
				t.Errorf("%v on %d nodes: %d bytes with one rank each, and %d with eight", kind, nodes, one, eight)
			}
		}
	}
}

func TestHalvesCostExtraBytesOnlyAsPartialSums(t *testing.T) {
	for _, c := range []struct{ nodes, each, blocks int }{{4, 1, 3}, {4, 2, 6}, {20, 1, 1 + 2*18}} {
		o := bulk(t, Spec{Kind: ReduceScatter, Size: 1 << 20 / int64(c.each), Widening: 2}, place(c.nodes, c.each))
		if got := slices.Max(o.sent) >> 20; got != int64(c.blocks) {
			t.Errorf("%d nodes of %d ranks: a node sent %d blocks' worth, want %d", c.nodes, c.each, got, c.blocks)
		}
	}
}

func TestTheWidestPartialSumsFitInTheLeastMemory(t *testing.T) {
	for _, nodes := range []int{2, 3, 4, 16, 17, 64} {
		for _, kind := range []Kind{AllReduce, Reduce, ReduceScatter} {
			for _, share := range []int64{maxTreeShare, minPiece - 8, 4 << 20} {
				spec := Spec{Kind: kind, Size: min(share*int64(nodes), 16<<20), Widening: 8}
				if kind.Blocked() {
					spec.Size /= int64(2 * nodes)
				}
				bulk(t, spec, place(nodes, 2))
			}
		}
	}
}
