package proto

// This is what status says of the whole cluster: its groups, who holds each up, and its elastic jobs.

import (
	"cmp"
	"fmt"
)

// ClusterStatus is what the nodes have said about their groups and jobs.
type ClusterStatus struct {
	// AgeSeconds is how long ago the asking ended. It is above 0 if the daemon has reused an earlier answer.
	AgeSeconds float64 `json:"age_seconds"`
	// Answered counts the nodes that did, this one included. Silent has the others, whose groups may be missing.
	Answered int          `json:"answered"`
	Silent   []SilentNode `json:"silent"`
	// Groups has those that are held up first. UnlistedGroups estimates how many more there are.
	Groups         []ClusterGroup `json:"groups"`
	UnlistedGroups int            `json:"unlisted_groups"`
	// Elastic has the jobs with no member on this node, and UnlistedElastic counts further ones.
	Elastic         []ElasticStatus `json:"elastic"`
	UnlistedElastic int             `json:"unlisted_elastic"`
	// Fetches has those of the other nodes, and UnlistedFetches counts further ones.
	Fetches         []FetchStatus `json:"fetches"`
	UnlistedFetches int           `json:"unlisted_fetches"`
}

// SilentNode is a node that could not be asked.
type SilentNode struct {
	Node  string `json:"node"`
	Cause string `json:"cause"`
}

// The states of a ClusterGroup.
const (
	// GroupHeldUp has waited for a second or more, and it is known for whom.
	GroupHeldUp = "held up"
	// GroupForming lacks some ranks.
	GroupForming = "forming"
	// GroupWaiting has waited as long, but for no rank in particular, or was not looked into.
	GroupWaiting = "waiting"
	// GroupBusy has operations that are young, or whose bytes are moving.
	GroupBusy = "busy"
	GroupIdle = "idle"
)

// ClusterGroup is one group, or all the groups of a [Label]'s family.
type ClusterGroup struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	// Groups is 1 unless this is a family. The Size of a family counts its processes.
	Groups int `json:"groups"`
	Size   int `json:"size"`
	// Ranks and Nodes have the first 16, and NodeCount counts all nodes.
	Ranks     []RankProcess `json:"ranks"`
	Nodes     []string      `json:"nodes"`
	NodeCount int           `json:"node_count"`

	State string `json:"state"`
	// WaitingSeconds is the longest wait of any rank, for an operation or for the group to form.
	WaitingSeconds float64 `json:"waiting_seconds"`
	// HeldUpBy has up to 16 ranks at which the waits end, or that have not joined. Cause tells the chain of waits.
	HeldUpBy []Holder `json:"held_up_by"`
	Cause    string   `json:"cause"`
}

// RankProcess says which process holds a rank.
type RankProcess struct {
	Rank int `json:"rank"`
	// Role is the program's own name for the rank, if it has given one.
	Role string `json:"role"`
	// Node is empty if the rank has not joined. PID is 0 if its daemon cannot be asked, or cannot see the process.
	Node string `json:"node"`
	PID  int    `json:"pid"`
}

// Name is the role, or else such as "rank 2".
func (p RankProcess) Name() string { return cmp.Or(printable(p.Role), fmt.Sprint("rank ", p.Rank)) }

// NameWithPID adds the process id, if that is known.
func (p RankProcess) NameWithPID() string {
	if p.PID == 0 {
		return p.Name()
	}
	return fmt.Sprintf("%s (pid %d)", p.Name(), p.PID)
}

// Holder is a rank that holds a group up.
type Holder struct {
	// Group is the one in which it has that rank. It is another than the group that waits, if the waits lead there.
	Group string `json:"group"`
	RankProcess
	// State is as in RankStatus.
	State string `json:"state"`
}

// GroupTitle is how a sentence names a group.
func GroupTitle(name, description string) string {
	if description == "" {
		return fmt.Sprintf("%q", name)
	}
	return fmt.Sprintf("%q (%s)", name, printable(description))
}

// printable escapes control characters as %q does, without the quotes. The sentence may end up in an error, on a terminal.
func printable(text string) string {
	quoted := fmt.Sprintf("%q", text)
	return quoted[1 : len(quoted)-1]
}
