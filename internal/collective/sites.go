package collective

// Reductions follow only the names of sites, as the roster has them, so that their bits never depend on a measurement.
// The nodes with no name are one more site.
//
// A broadcast or an all-gather has the same result by any way. For those, each node with no name names in its vote a node
// that it has measured to be near, and shares its site. All nodes see the same votes, and so make the same plan.

import (
	"slices"

	"p2pd/internal/schedule"
)

// nearPair says that a node has a short round trip to another.
type nearPair struct{ node, other int }

// siteNumbers labels each node with the first that has the same name of a site.
func siteNumbers(names []string) []int {
	labels, first := make([]int, len(names)), map[string]int{}
	for node, name := range names {
		if _, seen := first[name]; !seen {
			first[name] = node
		}
		labels[node] = first[name]
	}
	return labels
}

func (r *run) followsRoundTrips() bool {
	return r.kind() == schedule.Broadcast || r.kind() == schedule.AllGather
}

// ownNearPairs is this node's part of a vote: the first near node with a name, or else the first with none.
func (r *run) ownNearPairs() []nearPair {
	g := r.group
	if !r.followsRoundTrips() || g.siteNames[g.node] != "" {
		return nil
	}
	for _, wantsName := range [...]bool{true, false} {
		for other, name := range g.Names {
			hasName := g.siteNames[other] != ""
			if other != g.node && hasName == wantsName && g.engine.isNear(name) {
				return []nearPair{{g.node, other}}
			}
		}
	}
	return nil
}

func (g *group) hasNodes(pairs []nearPair) bool {
	isStranger := func(node int) bool { return node < 0 || node >= len(g.Names) }
	return !slices.ContainsFunc(pairs, func(p nearPair) bool { return isStranger(p.node) || isStranger(p.other) })
}

// sites labels each node with its site for this run.
func (r *run) sites(pairs []nearPair) []int {
	g := r.group
	if !r.followsRoundTrips() {
		return g.namedSites
	}

	// This is a union-find: each node points toward the one that stands for its site.
	toward := slices.Clone(g.namedSites)
	for node, name := range g.siteNames {
		if name == "" {
			toward[node] = node
		}
	}
	find := func(node int) int {
		for toward[node] != node {
			toward[node] = toward[toward[node]]
			node = toward[node]
		}
		return node
	}
	for _, pair := range pairs {
		from, to := find(pair.node), find(pair.other)
		toward[from] = to
	}

	labels := make([]int, len(toward))
	for node := range labels {
		labels[node] = find(node)
	}
	return labels
}
