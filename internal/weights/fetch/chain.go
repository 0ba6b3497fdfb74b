package fetch

import "slices"

// maxAhead is how many of the nodes ahead in the chain are tried for a piece before its publisher.
const maxAhead = 8

// Follower is a node in a chain, as it describes itself at the start of a round.
type Follower struct {
	Node string `json:"-"`
	// Base is the earlier version that it holds, or 0 if it can be sent no differences.
	Base uint64
	// Wants is a hash of which pieces it fetches, and Needs of those among them that its base does not have as they are.
	Wants, Needs uint64

	// Claims says that it will send a [Claim] before it asks another site for anything. Only then does Held have
	// the pieces that it holds, or will copy from its base.
	Claims bool `json:",omitzero"`
	Held   Set  `json:",omitzero"`
	// Continues says that the round is not the first of its fetch, so that what it has claimed is still to come.
	Continues bool `json:",omitzero"`

	imports Set  // the pieces that it brings into its site
	lost    bool // it has come back without pieces that it may have passed on, as after a restart
}

// Chain is the nodes that fetch a version, in the order in which they began. One node, its keeper, has it for all.
//
// A node follows only its neighbours, which are the nodes of its own site. So each site has a chain of its own within this one.
type Chain []Follower

// Join puts a node at the end, unless it has a place, and returns those ahead from which it can take pieces, nearest first.
func (c *Chain) Join(f Follower, isNeighbour func(node string) bool) (ahead []string) {
	place := c.placeOf(f.Node)
	if place < 0 {
		place = len(*c)
		*c = append(*c, f)
	}
	before := (*c)[place]
	f.lost = before.lost
	if f.Continues {
		f.imports = before.imports
	} else if !f.Held.hasAll(before.Held) || !f.Held.hasAll(before.imports) {
		f.lost = true
	}
	(*c)[place] = f

	for _, other := range c.ahead(place, isNeighbour) {
		ahead = append(ahead, other.Node)
	}
	return ahead
}

func (c Chain) placeOf(node string) int {
	return slices.IndexFunc(c, func(f Follower) bool { return f.Node == node })
}

func (c Chain) ahead(place int, isNeighbour func(node string) bool) (ahead []Follower) {
	for _, other := range slices.Backward(c[:place]) {
		if len(ahead) < maxAhead && c[place].canFollow(other) && isNeighbour(other.Node) {
			ahead = append(ahead, other)
		}
	}
	return ahead
}

// canFollow requires the same pieces, or f would wait while the other fetches different ones.
// If f can be sent differences, the other must be able to make them.
func (f Follower) canFollow(other Follower) bool {
	return f.Needs == other.Needs && (f.Base == 0 || f.Base == other.Base)
}
