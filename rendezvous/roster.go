package rendezvous

import (
	"crypto/sha256"
	"encoding/binary"

	"p2pd/internal/wire"
)

// fanOut is the most nodes that all deal with each other directly, and the number of a node's children in the tree of a larger group.
const fanOut = 16

// groupID names one attempt to form a group, and the group if that starts. The same claims give the same epoch, so attempts are numbered too.
type groupID struct{ epoch, attempt uint64 }

func epochOf(name string, claims []claim) uint64 {
	all := wire.Writer(nil).Text(name)
	for _, c := range claims {
		all = all.Text(c.nonce)
	}
	digest := sha256.Sum256(all)
	return binary.LittleEndian.Uint64(digest[:])
}

// roster says which node holds each rank. Nodes are numbered in the order of their first ranks.
type roster struct {
	nodes   []string // by number
	sites   []string // by number: the names that the nodes had when they made their claims
	numbers map[string]int
	holders []int32  // by rank: the number of its node
	runs    []uint64 // by number: the incarnations that made the claims. Only a proposal has them
}

// newRoster takes each rank's node, and its site.
func newRoster(nodes, sites []string) *roster {
	r := &roster{numbers: map[string]int{}}
	for rank, node := range nodes {
		r.extend(node, sites[rank], 1)
	}
	return r
}

// extend gives a node the next ranks.
func (r *roster) extend(node, site string, ranks int) {
	number, known := r.numbers[node]
	if !known {
		number = len(r.nodes)
		r.numbers[node] = number
		r.nodes = append(r.nodes, node)
		r.sites = append(r.sites, site)
	}
	for range ranks {
		r.holders = append(r.holders, int32(number))
	}
}

func (r *roster) size() int { return len(r.holders) }

func (r *roster) has(node string) bool {
	_, known := r.numbers[node]
	return known
}

// byRank returns each rank's node, and its site.
func (r *roster) byRank() (nodes, sites []string) {
	nodes, sites = make([]string, r.size()), make([]string, r.size())
	for rank, number := range r.holders {
		nodes[rank], sites[rank] = r.nodes[number], r.sites[number]
	}
	return nodes, sites
}

// ranksOf returns the ranks of the node with that number.
func (r *roster) ranksOf(number int) []int {
	var ranks []int
	for rank, holder := range r.holders {
		if int(holder) == number {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// large reports whether the nodes are too many for each to deal with all.
func (r *roster) large() bool { return len(r.nodes) > fanOut }

// adjacent reports whether two nodes always deal with each other: any two of a small group, or else a parent and its child.
func (r *roster) adjacent(a, b int) bool {
	if a == b {
		return false
	}
	return !r.large() || min(a, b) == (max(a, b)-1)/fanOut
}
