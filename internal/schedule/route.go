package schedule

const (
	// maxFan is the most nodes of its site, or other sites, with which a gateway deals directly.
	maxFan = maxDirect - 1
	// minChained is the size from which a reduce or a broadcast goes from site to site, so that none sends it twice.
	// Below it, the further hops would take longer than the further copies.
	minChained = 1 << 20
)

// route is a lane's tree. Its root is the lane's terminal, if it has one. Then come the gateway of its home,
// the gateways of the other sites, and below each gateway the rest of its site.
//
//	terminal ─ gateway ─┬─ node
//	              ┊     └─ node
//	           gateway ─┬─ node
//	                    └─ node
type route struct {
	sitePlanner
	lane lane
}

// stop is a node's place on a route.
type stop struct {
	depth    int
	parent   int   // unless the depth is 0
	children []End // as the inputs of a reduction
}

func (r route) stopAt(node int) stop {
	var s stop
	for _, child := range r.children(node) {
		combinesRanks := r.crowded(child) || len(r.children(child)) > 0
		s.children = append(s.children, End{Index: child, Partial: combinesRanks})
	}
	if node == r.lane.terminal {
		return s
	}

	site, index := r.sites.siteOf[node], r.sites.indexOf[node]
	outer, inner := r.amongSites(), r.within(site)
	s.depth = outer.depth(site) + inner.depth(index)
	if r.hasTerminalHop() {
		s.depth++
	}
	switch {
	case index != inner.top:
		s.parent = r.sites.nodes[site][inner.parent(index)]
	case site != outer.top:
		s.parent = r.gateway(outer.parent(site))
	default:
		s.parent = r.lane.terminal
	}
	return s
}

func (r route) children(node int) (children []int) {
	if node == r.lane.terminal && r.hasTerminalHop() {
		return []int{r.gateway(r.lane.home)}
	}
	site := r.sites.siteOf[node]
	for _, index := range r.within(site).children(r.sites.indexOf[node]) {
		children = append(children, r.sites.nodes[site][index])
	}
	if node == r.gateway(site) {
		for _, other := range r.amongSites().children(site) {
			children = append(children, r.gateway(other))
		}
	}
	return children
}

// gateway returns the node through which the lane enters and leaves a site.
func (r route) gateway(site int) int {
	// Every node is the terminal of some blocks, so each can take its own across.
	if r.Kind.Blocked() && site == r.lane.home && r.sites.indexOf[r.lane.terminal] < maxGateways {
		return r.lane.terminal
	}
	nodes := r.sites.nodes[site]
	return nodes[r.lane.turn%min(len(nodes), maxGateways)]
}

// hasTerminalHop reports whether the lane has a terminal that is not its gateway.
func (r route) hasTerminalHop() bool {
	return r.lane.terminal != noNode && r.lane.terminal != r.gateway(r.lane.home)
}

func (r route) amongSites() star {
	return star{size: r.sites.count(), fan: r.siteFan(), top: r.lane.home, omitted: noNode}
}

func (r route) within(site int) star {
	s := star{size: len(r.sites.nodes[site]), fan: maxFan, top: r.sites.indexOf[r.gateway(site)], omitted: noNode}
	if site == r.lane.home && r.hasTerminalHop() {
		s.omitted = r.sites.indexOf[r.lane.terminal]
		s.size--
	}
	return s
}

func (p sitePlanner) siteFan() int {
	if p.Kind.Rooted() && p.Size >= minChained {
		return 1
	}
	return maxFan
}

// height bounds the depth of every node on every route.
func (p sitePlanner) height() int {
	height := depthAt(p.sites.count()-1, p.siteFan()) + depthAt(p.sites.largest-1, maxFan)
	if p.Kind != AllReduce {
		height++ // for the terminal
	}
	return height
}

// star is a tree in which so many chains hang from the top. The top has position 0, and the other members follow in their order.
// So a member's depth and neighbours hardly change with the top, however many members there are.
type star struct {
	size, fan    int
	top, omitted int // members; the omitted one has no position, and does not count in the size
}

func depthAt(position, fan int) int { return (position + fan - 1) / fan }

func (s star) depth(member int) int { return depthAt(s.position(member), s.fan) }

func (s star) parent(member int) int { return s.member(max(0, s.position(member)-s.fan)) }

func (s star) children(member int) (children []int) {
	last := s.position(member) + s.fan
	first := last
	if member == s.top {
		first = 1
	}
	for position := first; position <= last && position < s.size; position++ {
		children = append(children, s.member(position))
	}
	return children
}

func (s star) position(member int) int {
	if member == s.top {
		return 0
	}
	position := member + 1
	for _, skipped := range [...]int{s.top, s.omitted} {
		if skipped != noNode && skipped < member {
			position--
		}
	}
	return position
}

func (s star) member(position int) int {
	if position == 0 {
		return s.top
	}
	member := position - 1
	for _, skipped := range [...]int{min(s.top, s.omitted), max(s.top, s.omitted)} {
		if skipped != noNode && skipped <= member {
			member++
		}
	}
	return member
}
