package schedule

// Between sites the network is slow, so each piece crosses to or from a site once:
//
//	lanes.go   the tensor is divided into lanes, each with a home site, and a gateway node in every site
//	route.go   a lane's route is a tree of all nodes, in which only gateways have edges between sites
//	sites.go   pieces are reduced up that tree, or spread down it, or both
//
// A route depends on the sizes, the placement and the sites alone, and so do the bits of a reduction.

import (
	"cmp"
	"slices"
)

// maxDistantPiece is small because a slow link is shared by dozens of connections. With 512 KiB one of them can take a second
// over a piece, while the others have nothing left to send.
const maxDistantPiece = 64 << 10

// siteMap is which nodes share a site. Sites are numbered in the order of their first nodes.
type siteMap struct {
	nodes   [][]int // by site
	siteOf  []int   // by node
	indexOf []int   // by node: its index among the nodes of its site
	largest int     // the most nodes in a site
}

func newSiteMap(labels []int) *siteMap {
	m, numbers := &siteMap{}, map[int]int{}
	for node, label := range labels {
		site, seen := numbers[label]
		if !seen {
			site = len(m.nodes)
			numbers[label] = site
			m.nodes = append(m.nodes, nil)
		}
		m.siteOf = append(m.siteOf, site)
		m.indexOf = append(m.indexOf, len(m.nodes[site]))
		m.nodes[site] = append(m.nodes[site], node)
		m.largest = max(m.largest, len(m.nodes[site]))
	}
	return m
}

func (m *siteMap) count() int { return len(m.nodes) }

// savesCrossings is false for one site, and for sites of one node each, where the other plans cross once already.
func (m *siteMap) savesCrossings() bool { return m.count() > 1 && m.largest > 1 }

// sitePlanner makes one node's plan in a group of several sites.
type sitePlanner struct {
	planner
	sites *siteMap
}

// acrossSites starts one piece at each level, from the lanes in turn. So the pieces stay large however many nodes there
// are, and the slow links carry some while the sites work on others.
func (p sitePlanner) acrossSites() Plan {
	c := p.cutter(p.buffers())
	c.width = cmp.Or(p.Width, c.width)
	if p.Distant {
		c.limit = min(c.limit, maxDistantPiece)
	}

	lanes := p.lanes()
	shares, stops := make([]share, len(lanes)), make([]stop, len(lanes))
	for i, l := range lanes {
		c.add(&shares[i], l.block)
		stops[i] = route{p, l}.stopAt(p.node)
	}

	// A piece is at the root of its route this many hops after its start.
	rootHop := 0
	if p.Kind.Reduces() {
		rootHop = p.height()
	}
	hops := p.hopsAt(stops, rootHop)

	plan := Plan{Levels: len(lanes)*mostPieces(shares) + p.lastHop(), Slot: c.slot()}
	if p.Distant {
		plan.LeastCrossing = 2 * int64(p.mostSteps()) * plan.Slot
	}
	plan.Level = func(steps []Step, level int) []Step {
		for _, hop := range hops {
			started := level - hop
			if started < 0 {
				continue
			}
			i := started % len(lanes)
			b, ok := shares[i].piece(started / len(lanes))
			switch {
			case ok && hop == rootHop-stops[i].depth:
				steps = append(steps, p.stepUp(b, stops[i]))
			case ok && hop == rootHop+stops[i].depth:
				steps = append(steps, p.stepDown(b, stops[i]))
			}
		}
		return steps
	}
	return plan
}

// hopsAt lists the hops at which some piece passes this node. The last comes first, so that at both ends of
// an edge a level has its oldest piece first.
func (p sitePlanner) hopsAt(stops []stop, rootHop int) (hops []int) {
	for _, s := range stops {
		if p.Kind.Reduces() {
			hops = append(hops, rootHop-s.depth)
		}
		if p.Kind.Spreads() {
			hops = append(hops, rootHop+s.depth)
		}
	}
	slices.Sort(hops)
	slices.Reverse(hops)
	return slices.Compact(hops)
}

// stepUp adds this node's part to its children's, for its parent. At the root, that is the result.
func (p sitePlanner) stepUp(b block, s stop) Step {
	step := Step{Size: b.size, In: p.reads(b)}
	if p.Kind.Reduces() {
		step.In = append(step.In, s.children...)
	}
	if s.depth == 0 {
		step.Out = p.deliveries(b, s)
		return step
	}
	step.Out = []End{{Index: s.parent}}
	step.Partial = len(step.In) > 1
	return step
}

// stepDown passes the result on.
func (p sitePlanner) stepDown(b block, s stop) Step {
	return Step{Size: b.size, In: []End{{Index: s.parent}}, Out: p.deliveries(b, s)}
}

func (p sitePlanner) deliveries(b block, s stop) []End {
	ends := p.writes(b)
	if p.Kind.Spreads() {
		for _, child := range s.children {
			ends = append(ends, End{Index: child.Index})
		}
	}
	return ends
}

func (p sitePlanner) lastHop() int {
	if p.Kind == AllReduce {
		return 2 * p.height()
	}
	return p.height()
}

// mostSteps bounds those of a level, which has one for each hop at which a piece can be here.
func (p sitePlanner) mostSteps() int {
	// Over all routes a node has up to three depths in its site, and its site three among the sites.
	// Those add up in 8 ways, which an all-reduce passes twice, or in 12 below a terminal.
	const mostHops = 16
	return min(p.lastHop()+1, mostHops)
}

// buffers is the most that a step needs, beside the results of two levels.
func (p sitePlanner) buffers() int {
	arriving := 1
	if p.Kind.Reduces() {
		arriving = min(p.sites.largest-1, maxFan) + min(p.sites.count()-1, p.siteFan())
	}
	const localInputAndResult = 2
	return 2*p.mostSteps() + arriving + localInputAndResult
}
