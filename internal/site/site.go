// Package site decides which nodes are close enough together to count as one site.
//
// A node's site is the name that its operator gave it, or else its vicinity: a label that nodes with short round trips
// between them come to share. Whatever can change a result follows names alone, so that no bit depends on noise.
//
//	site.go      names, vicinities, and the division of a list of nodes into sites
//	distance.go  what a handful of round trips to one node prove
//	witness.go   when to probe that node again
//	survey.go    which nodes to measure, and which vicinity to take
//	proposal.go  the names to suggest for the vicinities
//
// The package does no I/O and is handed the time.
package site

import (
	"fmt"
	"regexp"
	"time"
)

// MaxName is that of a Kubernetes label's value, so that a zone or a region can serve as a name.
const MaxName = 63

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// ValidateName returns an error if no site can have that name. The empty one stands for none.
func ValidateName(name string) error {
	if name != "" && (len(name) > MaxName || !validName.MatchString(name)) {
		return fmt.Errorf("site name %.128q must be up to %d letters, digits, dots, dashes and underscores, and begin with a letter or a digit", name, MaxName)
	}
	return nil
}

// Vicinity is what a node has found out about where it is. It is the zero value until the node has measured.
type Vicinity struct {
	// Label is shared by nodes that are near each other. Older labels are lower.
	Label uint64
	// Distance is the round trip to the nearest older vicinity, or 0 if none has proved to be far.
	Distance time.Duration
}

// Measured reports whether the node has taken a label.
func (v Vicinity) Measured() bool { return v.Label != 0 }

// Key is equal for nodes that count as near each other. It is 0 for all that have no proof of being far from anyone,
// so neither a node that has yet to measure nor two labels that have yet to merge can split a flat cluster.
func (v Vicinity) Key() uint64 {
	if v.Distance == 0 {
		return 0
	}
	return v.Label
}

// Node is a member of the cluster, and where it is.
type Node struct {
	Name        string
	Incarnation uint64
	// Site is the name that it was given, if any.
	Site     string
	Vicinity Vicinity
}

// Divide returns the site of each node, numbered from 0 in the order of the list. It reads only Site and Vicinity.
//
// Nodes with a name are divided by it. One without goes with the first named node of its vicinity, or else with its vicinity.
func Divide(nodes []Node) []int {
	firstName := map[uint64]string{} // by vicinity
	for _, n := range nodes {
		if firstName[n.Vicinity.Key()] == "" {
			firstName[n.Vicinity.Key()] = n.Site
		}
	}

	type identity struct {
		name     string
		vicinity uint64
	}
	numbers := map[identity]int{}
	sites := make([]int, len(nodes))
	for i, n := range nodes {
		id := identity{name: n.Site}
		if id.name == "" {
			id.name = firstName[n.Vicinity.Key()]
		}
		if id.name == "" {
			id.vicinity = n.Vicinity.Key()
		}

		if _, seen := numbers[id]; !seen {
			numbers[id] = len(numbers)
		}
		sites[i] = numbers[id]
	}
	return sites
}
