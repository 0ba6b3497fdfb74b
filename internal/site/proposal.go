package site

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// maxListed keeps a proposal for a large cluster to a line that can be read.
const maxListed = 4

// Proposal is a name for each vicinity.
type Proposal struct {
	// Sites are in the order of their first nodes.
	Sites []Proposed
	// RoundTrip is the shortest that was measured between two vicinities.
	RoundTrip time.Duration
}

// Proposed is one site of a proposal.
type Proposed struct {
	Name string
	// Nodes are sorted.
	Nodes []string
}

// Propose returns names for nodes that are far apart, or nil if there are none such or their names already say so.
// It leaves out nodes that have yet to measure. A vicinity keeps a name that it has, unless an earlier one has that too.
func Propose(nodes []Node) *Proposal {
	vicinities := byVicinity(nodes)
	if len(vicinities) < 2 || areNamedApart(vicinities) {
		return nil
	}

	p := &Proposal{}
	for _, members := range vicinities {
		proposed := Proposed{Name: p.nameFor(members, nodes)}
		for _, n := range members {
			proposed.Nodes = append(proposed.Nodes, n.Name)
			if d := n.Vicinity.Distance; d > 0 && (p.RoundTrip == 0 || d < p.RoundTrip) {
				p.RoundTrip = d
			}
		}
		p.Sites = append(p.Sites, proposed)
	}
	return p
}

// byVicinity groups the nodes that have measured, in the order of their names.
func byVicinity(nodes []Node) (vicinities [][]Node) {
	byName := func(a, b Node) int { return cmp.Compare(a.Name, b.Name) }
	index := map[uint64]int{}
	for _, n := range slices.SortedFunc(slices.Values(nodes), byName) {
		if !n.Vicinity.Measured() {
			continue
		}
		i, seen := index[n.Vicinity.Key()]
		if !seen {
			i = len(vicinities)
			index[n.Vicinity.Key()] = i
			vicinities = append(vicinities, nil)
		}
		vicinities[i] = append(vicinities[i], n)
	}
	return vicinities
}

// areNamedApart allows several names within a vicinity: the operator may know of a slow link that is short.
func areNamedApart(vicinities [][]Node) bool {
	home := map[string]int{} // of each name
	for i, members := range vicinities {
		for _, n := range members {
			first, seen := home[n.Site]
			if n.Site == "" || seen && first != i {
				return false
			}
			home[n.Site] = i
		}
	}
	return true
}

// nameFor returns a name that the members have and no earlier site has been given, or else one that no node has.
func (p *Proposal) nameFor(members, all []Node) string {
	isGiven := func(name string) bool {
		return slices.ContainsFunc(p.Sites, func(s Proposed) bool { return s.Name == name })
	}
	for _, n := range members {
		if n.Site != "" && !isGiven(n.Site) {
			return n.Site
		}
	}

	for number := len(p.Sites) + 1; ; number++ {
		name := fmt.Sprint("site-", number)
		inUse := slices.ContainsFunc(all, func(n Node) bool { return n.Site == name })
		if !inUse && !isGiven(name) {
			return name
		}
	}
}

// Settings says what to set where, as in "--site site-1 on a, b; --site site-2 on c". The prefix stands before each name.
func (p *Proposal) Settings(prefix string) string {
	var settings []string
	for _, s := range p.Sites {
		nodes := strings.Join(s.Nodes[:min(len(s.Nodes), maxListed)], ", ")
		if more := len(s.Nodes) - maxListed; more > 0 {
			nodes += fmt.Sprintf(" and %d more near them", more)
		}
		settings = append(settings, prefix+s.Name+" on "+nodes)
	}
	return strings.Join(settings, "; ")
}
