package schedule

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"p2pd/internal/proto"
)

var siteKinds = []Kind{AllReduce, Reduce, ReduceScatter, Broadcast, AllGather}

// alternating deals out nodes to sites of the given sizes in turn, which is the worst order for a ring.
func alternating(sizes ...int) (sites []int) {
	for round := range slices.Max(sizes) {
		for site, size := range sizes {
			if round < size {
				sites = append(sites, site)
			}
		}
	}
	return sites
}

// crossings returns the bytes that leave each site, and those that each node sends to other sites or receives from them.
func (o outcome) crossings(sites []int) (leaving, byNode []int64) {
	leaving, byNode = make([]int64, slices.Max(sites)+1), make([]int64, len(sites))
	for path, bytes := range o.between {
		from, to := path[0], path[1]
		if sites[from] != sites[to] {
			leaving[sites[from]] += bytes
			byNode[from] += bytes
			byNode[to] += bytes
		}
	}
	return leaving, byNode
}

// leastCrossing is what must cross in all: every site gives its part of each byte, or gets each, unless it is that byte's home.
func leastCrossing(spec Spec, ranks, sites int) int64 {
	least := spec.Whole(ranks) * int64(sites-1)
	if spec.Kind == AllReduce {
		return 2 * least
	}
	return least
}

func drawSites(seed uint64) (Spec, *Placement) {
	random := rand.New(rand.NewPCG(seed, 2))
	// These are the most nodes and sites: a few of each, sites beyond maxGateways, and more sites than maxFan.
	shape := [][2]int{{8, 3}, {8, 3}, {70, 3}, {60, 40}}[seed/5%4]
	nodes := 3 + random.IntN(shape[0])
	var names []string
	for rank := range nodes + random.IntN(nodes) {
		names = append(names, fmt.Sprint(rank%nodes))
	}
	random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })

	spec := Spec{Kind: siteKinds[seed%5], Root: random.IntN(len(names)), Width: random.IntN(MaxWidth + 1)}
	spec.Distant = random.IntN(2) == 0
	for range nodes - 3 {
		spec.Sites = append(spec.Sites, random.IntN(shape[1]))
	}
	spec.Sites = append(spec.Sites, 0, 1, 0)

	scale := []int64{3, 9000, 200_000, 1 << 20}[random.IntN(4)]
	if spec.Kind.Blocked() {
		scale = 1 + scale/int64(len(names))
	}
	size := func() int64 { return 4 * random.Int64N(scale) * min(1, random.Int64N(8)) }
	spec.Size = size()
	if spec.Kind.Blocked() && random.IntN(2) == 0 {
		for range names {
			spec.Blocks = append(spec.Blocks, size())
		}
	}
	if spec.Kind.Reduces() && random.IntN(2) == 0 {
		spec.Widening = 1 << random.IntN(4)
	}
	return spec, Place(names)
}

func TestAnySitesGetTheRightResultAndCrossOnce(t *testing.T) {
	for seed := range uint64(120) {
		spec, p := drawSites(seed)
		t.Run(fmt.Sprint(seed, spec.Kind), func(t *testing.T) {
			leaving, _ := bulk(t, spec, p).crossings(spec.Sites)
			least := leastCrossing(spec, len(p.NodeOf), newSiteMap(spec.Sites).count())
			if spec.Widening <= 1 && sum(leaving) != least {
				t.Errorf("%d bytes crossed, and %d had to", sum(leaving), least)
			}
		})
	}
}

func TestTheNodesOfASiteShareItsCrossing(t *testing.T) {
	for _, sizes := range [][]int{{3, 3}, {1, 5}, {3, 4}, {2, 3, 4}, {7, 11, 13}, {20, 2}} {
		sites := alternating(sizes...)
		for _, kind := range siteKinds {
			spec := Spec{Kind: kind, Size: 12 << 20, Sites: sites, Width: 1}
			if kind.Blocked() {
				spec.Size = 1 << 20
			}
			_, byNode := bulk(t, spec, place(len(sites), 1)).crossings(sites)

			for site, nodes := range newSiteMap(sites).nodes {
				var shares []int64
				for _, node := range nodes {
					shares = append(shares, byNode[node])
				}
				equal := sum(shares) / int64(min(len(nodes), maxGateways))
				if slices.Max(shares) > equal*5/4 {
					t.Errorf("%v on sites of %v: the nodes of site %d carry %v", kind, sizes, site, shares)
				}
			}
		}
	}
}

func TestNoSiteSendsMoreThanItsShare(t *testing.T) {
	const size = 12 << 20
	sites := alternating(1, 2, 5, 3)
	for kind, want := range map[Kind]int64{AllReduce: 2 * size * 3 / 4, Broadcast: size, Reduce: size} {
		leaving, _ := bulk(t, Spec{Kind: kind, Size: size, Root: 2, Sites: sites}, place(len(sites), 2)).crossings(sites)
		if most := slices.Max(leaving); most > want*101/100 {
			t.Errorf("%v: a site sends %d bytes, want %d", kind, most, want)
		}
	}
}

func TestHalvesCrossWidenedOnlyAsPartialSums(t *testing.T) {
	const size = 12 << 20
	for _, c := range []struct {
		sizes []int
		want  int64
	}{{[]int{3, 3}, size * 3 / 2}, {[]int{1, 3}, size}, {[]int{3, 1}, size}} {
		sites := alternating(c.sizes...)
		leaving, _ := bulk(t, Spec{Kind: AllReduce, Size: size, Widening: 2, Sites: sites}, place(len(sites), 1)).crossings(sites)
		if leaving[0] != c.want || leaving[1] != c.want {
			t.Errorf("sites of %v send %v bytes, want %d each", c.sizes, leaving, c.want)
		}
	}
}

func TestANodeOfALargeSiteHasFewPeersAndFitsTheWidestSums(t *testing.T) {
	sites := alternating(append(slices.Repeat([]int{1}, 32), 50, 50)...)
	o := bulk(t, Spec{Kind: AllReduce, Size: 1 << 20, Widening: 8, Sites: sites}, place(len(sites), 1))
	peers := make([]int, len(sites))
	for path := range o.between {
		if sites[path[0]] == sites[path[1]] {
			peers[path[0]]++
		}
	}
	if slices.Max(peers) > maxFan+2 {
		t.Errorf("a node sends to %d others of its site", slices.Max(peers))
	}
}

func listed(plan Plan) (steps []Step) {
	for level := range plan.Levels {
		steps = plan.Level(steps, level)
	}
	return steps
}

func TestOneSiteOrOneNodeInEachChangesNoPlan(t *testing.T) {
	p := place(4, 2)
	for _, kind := range siteKinds {
		for _, sites := range [][]int{{7, 7, 7, 7}, {0, 1, 2, 3}} {
			without := Bulk(Spec{Kind: kind, Size: 1 << 20}, p, 1)
			with := Bulk(Spec{Kind: kind, Size: 1 << 20, Sites: sites}, p, 1)
			if !reflect.DeepEqual(listed(with), listed(without)) {
				t.Errorf("sites %v change the plan of %v", sites, kind)
			}
		}
	}
}

// folds says, for each probed byte that a node reads, what it is combined with and where that goes. It leaves out what is merged.
func folds(plan Plan, probes []int64) map[int64]string {
	found := map[int64]string{}
	for _, step := range listed(plan) {
		first := step.In[0]
		if !first.Local || step.Merges {
			continue
		}
		var way []End
		for _, end := range slices.Concat(step.In, step.Out) {
			end.Offset = 0
			way = append(way, end)
		}
		for _, probe := range probes {
			if first.Offset <= probe && probe < first.Offset+step.Size {
				found[probe] = fmt.Sprint(way)
			}
		}
	}
	return found
}

func TestAnotherAttemptAddsWhatIsNotFinalInTheSameOrder(t *testing.T) {
	for seed := range uint64(100) {
		spec, p := drawSites(seed)
		whole := spec.Whole(len(p.NodeOf))
		if !spec.Kind.Reduces() || whole == 0 {
			continue
		}
		random := rand.New(rand.NewPCG(seed, 3))
		again := spec
		again.Width, again.Distant = 1+random.IntN(MaxWidth), !spec.Distant
		again.Final = proto.Ranges{}
		var probes []int64
		for range 20 {
			start := random.Int64N(whole) &^ 3
			again.Final = again.Final.Add(start, 4+random.Int64N(1+(whole-start-4)/16)&^3)
			probes = append(probes, start, random.Int64N(whole))
		}
		simulate(t, again, p, func(node int) Plan { return planner{again, p, node, len(p.Ranks)}.bulk() })

		node := random.IntN(len(p.Ranks))
		want := folds(Bulk(spec, p, node), probes)
		maps.DeleteFunc(want, func(probe int64, _ string) bool { return again.Final.Covers(probe, 1) })
		if got := folds(Bulk(again, p, node), probes); !maps.Equal(got, want) {
			t.Fatalf("seed %d: node %d folds %v, and first did %v", seed, node, got, want)
		}
	}
}
