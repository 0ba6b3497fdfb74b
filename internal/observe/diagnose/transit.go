package diagnose

// A rank can wait for bytes as well as for another rank's call. Such a wait ends with no rank's help, or shows a fault of the
// network. Either way the rank is in no deadlock, whatever other receives it has posted ahead.

import (
	"fmt"
	"slices"

	"p2pd/internal/proto"
)

// AnyInTransit reports whether some rank waits for bytes.
func (g *Group) AnyInTransit() bool {
	return slices.ContainsFunc(g.ranks, func(r proto.RankStatus) bool { return g.inTransit(r.Rank) })
}

// inTransit reports whether one of a rank's operations has all the calls that it needs, and waits only for bytes.
func (g *Group) inTransit(rank int) bool {
	r := g.reports[rank]
	isAnswered := func(w Wait) bool { return g.isAnswered(rank, w) }
	return r != nil && (r.Matched || slices.ContainsFunc(r.Waits, isAnswered))
}

// isAnswered reports whether the other side has made its call, although the news of that may not have arrived.
func (g *Group) isAnswered(rank int, w Wait) bool {
	switch {
	case w.Met:
		return true
	case w.Collective != 0:
		return len(g.lateFor(w.Collective)) == 0
	case !g.has(w.Peer) || g.reports[w.Peer] == nil:
		return false
	}
	fits := func(other Wait) bool {
		isForThis := other.Peer == rank || other.Peer == proto.AnySource
		return other.Collective == 0 && other.Sends != w.Sends && other.Tag == w.Tag && isForThis
	}
	return slices.ContainsFunc(g.reports[w.Peer].Waits, fits)
}

// obstacleTo describes the fault of the network that holds one of a rank's operations up, or returns "".
// A peer that is frozen or silent stalls the links too, but is then itself the cause.
func (g *Group) obstacleTo(rank int, w Wait) string {
	switch {
	case !g.formed():
		return ""
	case w.Collective != 0 && len(g.lateFor(w.Collective))+len(g.stuck) == 0:
		return g.firstObstacle
	case w.Collective != 0 || !g.has(w.Peer) || g.reports[w.Peer] == nil || g.isStuck(w.Peer):
		return ""
	}

	ours, theirs := g.reports[rank], g.reports[w.Peer]
	if ours.Obstacles[theirs.Node] != "" {
		return ours.describeObstacle(theirs.Node)
	}
	if theirs.Obstacles[ours.Node] != "" {
		return theirs.describeObstacle(ours.Node)
	}
	return ""
}

// findObstacle describes some fault between two of the group's nodes, or returns "".
func (g *Group) findObstacle() string {
	for _, r := range g.reports {
		if r == nil || len(r.Obstacles) == 0 {
			continue
		}
		i := slices.IndexFunc(g.survey.Nodes, func(node string) bool { return r.Obstacles[node] != "" })
		if i >= 0 {
			return r.describeObstacle(g.survey.Nodes[i])
		}
	}
	return ""
}

func (r *Report) describeObstacle(node string) string {
	return fmt.Sprintf("from node %q to node %q, %s", r.Node, node, r.Obstacles[node])
}
