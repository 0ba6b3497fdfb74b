package fetch

import "slices"

// maxAhead is how many of the nodes ahead in the chain are tried for a piece before its publisher.
const maxAhead = 8

// Follower is a node in a chain.
type Follower struct {
	Node string
	// Base is the earlier version that it holds, or 0 if it can be sent no differences. Needs is from [Fetch.Needs].
	Base, Needs uint64
}

// Chain is the nodes that fetch a version, in the order in which they began. One node keeps it for all.
type Chain []Follower

// Join puts a node at the end, unless it has a place, and returns those ahead from which it can take pieces, nearest first.
func (c *Chain) Join(f Follower) (ahead []string) {
	place := slices.IndexFunc(*c, func(other Follower) bool { return other.Node == f.Node })
	if place < 0 {
		place = len(*c)
		*c = append(*c, f)
	}
	(*c)[place] = f

	for _, other := range slices.Backward((*c)[:place]) {
		if len(ahead) < maxAhead && f.canFollow(other) {
			ahead = append(ahead, other.Node)
		}
	}
	return ahead
}

// canFollow requires the same pieces, or f would wait while the other fetches different ones.
// If f can be sent differences, the other must be able to make them.
func (f Follower) canFollow(other Follower) bool {
	return f.Needs == other.Needs && (f.Base == 0 || f.Base == other.Base)
}
