package schedule

import "p2pd/chunk"

const (
	// maxDirect is the most nodes for which a direct exchange is always used. Its pieces shrink as the nodes grow.
	maxDirect = 16
	// maxTreeShare is the share of an all-reduce, for each node, below which the hops of a ring cost more than the bytes of a tree.
	maxTreeShare = 32 << 10
)

// MinMemory is the least memory for each rank with which every plan can finish. Less would take smaller pieces, and
// those would slow down the groups that have more.
const MinMemory = 6 << 20

// Bulk plans a collective of any size for one node.
func Bulk(spec Spec, placement *Placement, node int) Plan {
	p := planner{Spec: spec, Placement: placement, node: node, nodes: len(placement.Ranks)}
	plan := p.bulk()
	if spec.Kind == AllReduce && len(spec.Final) > 0 {
		return merging(plan, spec.Final)
	}
	return plan
}

// bulk chooses the algorithm, and so the order of additions, with no regard to what is final.
func (p planner) bulk() Plan {
	if p.Kind.Reduces() || p.Kind.Spreads() {
		sites := newSiteMap(p.Sites)
		if sites.savesCrossings() {
			return sitePlanner{p, sites}.acrossSites()
		}
	}

	switch p.Kind {
	case Reduce, Broadcast:
		return p.tree()
	case AllReduce, ReduceScatter, AllGather:
		owned := p.owned()
		var largest int64
		for _, blocks := range owned {
			var size int64
			for _, b := range blocks {
				size += b.size
			}
			largest = max(largest, size)
		}
		if limit := p.directCutter().limit; limit >= leastLimit && (p.nodes <= maxDirect || largest <= limit) {
			return p.direct(owned)
		}
		if p.Kind == AllReduce && largest <= maxTreeShare {
			return p.tree()
		}
		return p.ring(owned)
	}
	return p.exchange()
}

// owned gives each block to the node at which it starts or ends. An all-reduce is cut into one block for each node.
func (p planner) owned() [][]block {
	owned := make([][]block, p.nodes)
	if p.Kind == AllReduce {
		units := (p.Size + chunk.Align - 1) / chunk.Align
		edge := func(node int) int64 { return min(p.Size, units*int64(node)/int64(p.nodes)*chunk.Align) }
		for node := range owned {
			owned[node] = []block{{src: everyone, dst: everyone, in: edge(node), out: edge(node), size: edge(node+1) - edge(node)}}
		}
		return owned
	}
	for _, b := range p.blocks() {
		node := p.NodeOf[max(b.src, b.dst)]
		owned[node] = append(owned[node], b)
	}
	return owned
}

func (c *cutter) shares(owned [][]block) []share {
	shares := make([]share, len(owned))
	for node, blocks := range owned {
		for _, b := range blocks {
			c.add(&shares[node], b)
		}
	}
	return shares
}
