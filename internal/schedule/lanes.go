package schedule

import (
	"cmp"
	"slices"

	"p2pd/chunk"
)

const (
	// maxGateways is the most nodes of one site that share its crossing. Each deals with all the others.
	maxGateways = maxDirect
	// maxTurns bounds the lanes of a home. It gives each gateway at least four, so that none has much more than another.
	maxTurns = 4 * maxGateways
	// noNode is the terminal of an all-reduce.
	noNode = -1
)

// lane is a range of the tensor whose pieces all take one route.
type lane struct {
	block
	home     int // the site in which its reduction ends, or from which it spreads
	terminal int // the node there that has its one source or destination
	turn     int // it chooses the gateways
}

// lanes divides the collective, in the order in which the lanes take turns to start a piece.
func (p sitePlanner) lanes() []lane {
	byHome := make([][]lane, p.sites.count())
	if p.Kind.Blocked() {
		p.divideBlocks(byHome)
	} else {
		p.divideWhole(byHome)
	}

	var lanes []lane
	first := make([]int, len(byHome))
	for home, own := range byHome {
		first[home] = len(lanes)
		for _, l := range own {
			l.turn = len(lanes)
			lanes = append(lanes, l)
		}
	}

	// Each home's lanes are spaced evenly among the others', which keeps a slow link busy in both directions.
	slices.SortStableFunc(lanes, func(a, b lane) int {
		return cmp.Compare((a.turn-first[a.home])*len(byHome[b.home]), (b.turn-first[b.home])*len(byHome[a.home]))
	})
	return lanes
}

// divideWhole gives each home an equal part of the tensor.
func (p sitePlanner) divideWhole(byHome [][]lane) {
	homes, terminal := p.allReduceHomes(), noNode
	if p.Kind.Rooted() {
		terminal = p.NodeOf[p.Root]
		homes = []int{p.sites.siteOf[terminal]}
	}

	each := min(p.turns(), max(1, p.Size/int64(len(homes))/minPiece))
	parts := divide(p.blocks()[0], each*int64(len(homes)))
	for i, part := range parts {
		home := homes[i*len(homes)/len(parts)]
		byHome[home] = append(byHome[home], lane{block: part, home: home, terminal: terminal})
	}
}

// allReduceHomes is all sites, which loads their links alike. But if one of two has a single rank, its elements
// cross as they are, where the other's would cross as wider partial sums.
func (p sitePlanner) allReduceHomes() (homes []int) {
	for site, nodes := range p.sites.nodes {
		isOneRank := len(nodes) == 1 && len(p.Ranks[nodes[0]]) == 1
		sendsAll := isOneRank && p.sites.count() == 2 && p.Widening > 1
		if !sendsAll {
			homes = append(homes, site)
		}
	}
	return homes
}

// divideBlocks gives each rank's block to its site, in lanes of about one size.
func (p sitePlanner) divideBlocks(byHome [][]lane) {
	// A few equal blocks get a lane for each turn. Many even out among themselves.
	ranks := len(p.NodeOf)
	rounds := int64(max(len(byHome), min(ranks, maxGateways)))
	laneSize := max(minPiece, p.Whole(ranks)/rounds/p.turns()+1)

	for rank, b := range p.blocks() {
		terminal := p.NodeOf[rank]
		home := p.sites.siteOf[terminal]
		for _, part := range divide(b, (b.size+laneSize-1)/laneSize) {
			byHome[home] = append(byHome[home], lane{block: part, home: home, terminal: terminal})
		}
	}
}

// turns returns a number of lanes that the gateways of every site can share equally, or else maxTurns.
func (p sitePlanner) turns() int64 {
	sharesEqually := func(turns int) bool {
		return !slices.ContainsFunc(p.sites.nodes, func(nodes []int) bool { return turns%min(len(nodes), maxGateways) != 0 })
	}
	turns := 1
	for turns < maxTurns && !sharesEqually(turns) {
		turns++
	}
	return int64(turns)
}

// divide cuts a block into so many aligned parts, or fewer if it is too short for that.
func divide(b block, count int64) (parts []block) {
	plan := chunk.Plan{Size: b.size, Count: min(count, (b.size+chunk.Align-1)/chunk.Align)}
	for i := range plan.Count {
		offset, size := plan.Chunk(i)
		parts = append(parts, block{src: b.src, dst: b.dst, in: b.in + offset, out: b.out + offset, size: size})
	}
	return parts
}
