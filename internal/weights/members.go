package weights

import (
	"slices"
	"time"

	"p2pd/internal/site"
)

// Member is a node as gossip knows it.
type Member struct {
	Name string
	// Incarnation changes when its daemon restarts.
	Incarnation uint64
	// Clock is the time that its clock is known to show at least, or the zero time.
	Clock time.Time
	// Site and Vicinity say where it is.
	Site     string
	Vicinity site.Vicinity
}

// membersAnd returns the live members, and further nodes that gossip may have lost while links have not.
func (s *Store) membersAnd(also []string) []string {
	live, _ := s.network.Members()
	return append(namesOf(live), also...)
}

// others removes this node from a list.
func (s *Store) others(nodes []string) []string {
	return slices.DeleteFunc(nodes, func(node string) bool { return node == s.config.Node })
}

func namesOf(members []Member) []string {
	names := make([]string, len(members))
	for i, m := range members {
		names[i] = m.Name
	}
	return names
}

func setOf(nodes []string) map[string]bool {
	set := map[string]bool{}
	for _, node := range nodes {
		set[node] = true
	}
	return set
}
