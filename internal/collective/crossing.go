package collective

// The gateways of a site share one slow link. If each sent all that its work area holds, they would overflow that link's
// queue, and those that TCP favours would finish early and leave it half idle. So a node begins only as many steps that
// send to a distant site as keep its paths busy. Steps begin in order, so that also holds the other gateways to its pace.

import (
	"slices"

	"p2pd/internal/schedule"
)

const (
	// crossingGain is the window in bandwidth-delay products. As in BBR, 2 leaves room to find that a path can carry more.
	crossingGain = 2
	// minCrossing is the window on paths that have yet to be measured, or carry little.
	minCrossing = 1 << 20
)

// hasDistantNeighbor is this node's part of a vote on a run that may need a plan.
func (g *group) hasDistantNeighbor() bool {
	return slices.ContainsFunc(g.neighbors, func(node int) bool { return !g.engine.isNear(g.Names[node]) })
}

func (e *execution) isPaced() bool { return e.plan.LeastCrossing > 0 }

func (e *execution) crosses(step schedule.Step) bool {
	return e.isPaced() && slices.ContainsFunc(step.Out, func(out schedule.End) bool {
		return !out.Local && e.isAbroad(out.Index)
	})
}

func (e *execution) isAbroad(node int) bool { return e.sites[node] != e.sites[e.group.node] }

// mayCross reports whether the window has room for another step that crosses.
func (e *execution) mayCross() bool {
	g := e.group
	if g.crossing < max(minCrossing, e.plan.LeastCrossing) {
		return true
	}

	var bandwidthDelay int64
	for node, x := range e.exchanges {
		if x.numbered > 0 && e.isAbroad(node) {
			bandwidthDelay += g.engine.path.BandwidthDelay(g.Names[node])
		}
	}
	return g.crossing < crossingGain*bandwidthDelay
}
