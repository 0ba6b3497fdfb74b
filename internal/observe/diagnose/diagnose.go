// Package diagnose follows who is waiting for whom in a group, to the ranks that hold up the rest. It does no I/O.
package diagnose

import (
	"slices"
	"time"

	"p2pd/internal/proto"
)

const (
	// MinWait is how long an operation must have waited to count. Nodes report at different moments,
	// so in a group that is running well, two ranks can seem to be waiting for each other.
	MinWait = 250 * time.Millisecond
	// MaxWaits bounds the operations that a rank reports, and the ranks that it is said to wait for.
	MaxWaits = 16
	// frozenAfter is how long a client may leave its daemon's requests unanswered.
	frozenAfter = 250 * time.Millisecond
)

// Place is a rank in a group. Its Epoch is 0 until the group has formed.
type Place struct {
	Group string
	Epoch uint64
	Rank  int
	Node  string
}

// Wait is an operation that is pending, or that has just timed out.
type Wait struct {
	Peer       int    // of a send or a receive
	Collective uint64 // its number, or 0
	Met        bool   // the other side has shown up
}

// Report is what a node knows of one of its ranks.
type Report struct {
	Place
	Size            int
	Pending, Queued int
	Last            *proto.OperationStatus
	Called          uint64 // collectives
	Waits           []Wait
	// Unanswered is for how long the client has owed its daemon an answer.
	Unanswered time.Duration
	// Elsewhere is where the same client has been waiting longest, other than here.
	Elsewhere *Place
}

// Survey is what could be learned of one group.
type Survey struct {
	Nodes   []string // by rank, once it has formed
	Reports []Report
	Silent  map[string]string // the nodes that did not answer, and why
}

// Group is a survey, made ready for questions.
type Group struct {
	survey  Survey
	name    string
	reports []*Report // by rank
	ranks   []proto.RankStatus
}

// New needs a survey with at least one report.
func New(s Survey) *Group {
	first := s.Reports[0]
	g := &Group{survey: s, name: first.Group, reports: make([]*Report, first.Size), ranks: make([]proto.RankStatus, first.Size)}
	for i, r := range s.Reports {
		if g.has(r.Rank) {
			g.reports[r.Rank] = &s.Reports[i]
		}
	}
	var stuck []int
	for rank := range g.ranks {
		g.ranks[rank] = g.describe(rank)
		if g.isStuck(rank) && len(stuck) < MaxWaits {
			stuck = append(stuck, rank)
		}
	}
	laggards := map[uint64][]int{}
	for rank, r := range g.reports {
		if r == nil || g.isStuck(rank) {
			continue
		}
		status := &g.ranks[rank]
		for _, w := range r.Waits {
			status.WaitsFor = append(status.WaitsFor, g.awaited(w, laggards, stuck)...)
		}
		slices.Sort(status.WaitsFor)
		status.WaitsFor = slices.Compact(status.WaitsFor)
		status.WaitsFor = status.WaitsFor[:min(len(status.WaitsFor), MaxWaits)]
		if len(status.WaitsFor) > 0 && r.Pending > 0 {
			status.State = "waiting"
		}
	}
	return g
}

func (g *Group) has(rank int) bool { return rank >= 0 && rank < len(g.ranks) }

func (g *Group) formed() bool { return len(g.survey.Nodes) == len(g.ranks) }

func (g *Group) isStuck(rank int) bool {
	return g.ranks[rank].State == "frozen" || g.ranks[rank].State == "unreachable"
}

func (g *Group) describe(rank int) proto.RankStatus {
	status, r := proto.RankStatus{Rank: rank, WaitsFor: []int{}}, g.reports[rank]
	if g.formed() {
		status.Node = g.survey.Nodes[rank]
	}
	if r != nil {
		status.Node, status.Pending, status.Queued, status.Last = r.Node, r.Pending, r.Queued, r.Last
	}
	switch {
	case !g.formed() && r == nil:
		status.State = "missing"
	case !g.formed():
		status.State = "joining"
	case g.survey.Silent[status.Node] != "":
		status.State = "unreachable"
	case r == nil:
		status.State = "gone"
	case r.Unanswered > frozenAfter:
		status.State = "frozen"
	case r.Pending > 0:
		status.State = "busy"
	default:
		status.State = "idle"
	}
	return status
}

// awaited returns the ranks that hold an operation up. Once all have shown up, only one that is stuck does.
func (g *Group) awaited(w Wait, laggards map[uint64][]int, stuck []int) []int {
	if w.Collective == 0 {
		if g.has(w.Peer) && (!w.Met || g.isStuck(w.Peer)) {
			return []int{w.Peer}
		}
		return nil
	}
	late, known := laggards[w.Collective]
	for rank := 0; !known && rank < len(g.reports) && len(late) < MaxWaits; rank++ {
		if r := g.reports[rank]; r != nil && r.Called < w.Collective {
			late = append(late, rank)
		}
	}
	laggards[w.Collective] = late
	return slices.Concat(late, stuck)
}
