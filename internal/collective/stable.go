package collective

// A collective is complete on a node once its outcome is in the sockets of all ranks there, where the end of the daemon
// cannot take it back. It is stable once it is complete on every node. Until then some rank may need it to be run
// again, or to hear that it has succeeded, so clients and daemons keep it.
//
// Each vote says how far all is complete on its side of the edge, and each result how far all is stable. So a busy
// group sends nothing for this. A node asks its neighbours only if it must wait for it: before a rank leaves, or when
// it has kept too much.

import (
	"slices"
	"time"
)

// writeDelay is long enough for frames that have been queued to be written.
const writeDelay = time.Millisecond

// stability is how far a group's collectives have come. Each number stands for all collectives up to it.
type stability struct {
	stable   uint64
	complete uint64 // here
	// checkpoint will be complete when each rank's client has been written up to that rank's checkpoint.
	checkpoint uint64
	wanted     uint64 // this node waits for it to be stable

	sides     []side // by edge
	reportDue bool
}

// side is what a node and one neighbour have said of that.
type side struct {
	complete    uint64 // beyond the edge
	wanted      uint64 // the neighbour waits to hear that it is complete on this side
	told, asked uint64 // the same two, as this node last reported them
}

// Linger reports whether the rank's client keeps a collective that another rank may yet need. If so, released is called
// when that has ended, with no lock held. That includes the end of the group's collectives, and of the rank.
func (r *Rank) Linger(released func()) bool {
	g := r.lock()
	defer r.unlock()
	g.updateStable()
	if !r.isNeeded() {
		return false
	}
	r.released = released
	g.want(r.kept)
	return true
}

func (r *Rank) isNeeded() bool { return r.kept > r.group.stable && r.group.fault == nil }

func (r *Rank) release() {
	if r.released != nil {
		r.group.engine.runtime.Go(r.released)
		r.released = nil
	}
}

func (g *group) releaseRanks() {
	for _, r := range g.ranks {
		if !r.isNeeded() {
			r.release()
		}
	}
}

// want has the neighbours report when a collective is complete.
func (g *group) want(seq uint64) {
	g.wanted = max(g.wanted, seq)
	g.report()
}

// updateComplete moves on to the checkpoint, and then to a new one, as far as the clients have been written.
func (g *group) updateComplete() {
	unwritten := func(r *Rank) bool { return r.session.client.Written() < r.checkpoint }
	for g.complete < g.settled && !slices.ContainsFunc(g.ranks, unwritten) {
		g.complete = g.checkpoint
		g.checkpoint = g.settled
		for _, r := range g.ranks {
			r.checkpoint = r.answered
		}
	}
}

func (g *group) updateStable() {
	if g.resumed != nil {
		return // A rank that is not back yet may have ended fewer.
	}
	g.updateComplete()
	stable := g.complete
	for _, side := range g.sides {
		stable = min(stable, side.complete)
	}
	g.raiseStable(stable)
}

func (g *group) raiseStable(stable uint64) {
	if stable > g.stable {
		g.stable = stable
		g.dropKeptVotes()
		g.releaseRanks()
	}
}

// toward returns what is complete, and what is wanted, on this node's side of an edge.
func (g *group) toward(edge int) (complete, wanted uint64) {
	complete, wanted = g.complete, g.wanted
	if !g.tree {
		return complete, wanted
	}
	for other, side := range g.sides {
		if other != edge {
			complete, wanted = min(complete, side.complete), max(wanted, side.wanted)
		}
	}
	return complete, wanted
}

// report asks each neighbour what this node needs to know, and answers what it can.
func (g *group) report() {
	if g.fault != nil || g.resumed != nil {
		return
	}
	g.updateStable()
	for edge, side := range g.sides {
		complete, wanted := g.toward(edge)
		mustAsk := wanted > max(side.complete, side.asked)
		canAnswer := side.told < side.wanted && side.wanted <= complete
		if mustAsk || canAnswer {
			g.tellProgress(edge)
		}
	}
	// Nothing tells of the end of a write, so it is looked for again.
	g.reportAfter(tickDelay)
}

// reportAfter does nothing unless some node waits for a collective that has ended here, and is not yet complete.
func (g *group) reportAfter(delay time.Duration) {
	awaitsWrite := func(wanted uint64) bool { return g.complete < wanted && wanted <= g.settled }
	isAwaited := awaitsWrite(g.wanted) || slices.ContainsFunc(g.sides, func(s side) bool { return awaitsWrite(s.wanted) })
	if g.reportDue || !isAwaited {
		return
	}
	g.reportDue = true
	g.engine.runtime.After(delay, func() {
		g.owner.Lock()
		defer g.owner.Unlock()
		g.reportDue = false
		g.report()
		g.advance()
	})
}

func (g *group) tellProgress(edge int) {
	side := &g.sides[edge]
	side.told, side.asked = g.toward(edge)
	g.tell(g.neighbors[edge], message{kind: kindProgress, seq: g.stable, complete: side.told, wanted: side.asked})
}

func (g *group) heardComplete(edge int, complete uint64) {
	g.sides[edge].complete = max(g.sides[edge].complete, complete)
}

func (g *group) heardProgress(edge int, m message) {
	g.heardComplete(edge, m.complete)
	g.sides[edge].wanted = m.wanted
	if m.seq > g.settled {
		// This node has restarted, and will not vote for those again. Its neighbours may be waiting for that.
		g.skipTo(m.seq)
		for other := range g.neighbors {
			g.tellProgress(other)
		}
	}
	g.raiseStable(m.seq)
	g.updateStable()
	g.reportAfter(writeDelay)
	g.report()
	g.advance()
}

// skipTo forgets the collectives that a restarted node has learned to be stable.
func (g *group) skipTo(stable uint64) {
	g.announced = max(g.announced, stable)
	g.settled = max(g.settled, stable) // before any run is forgotten, or settle would count up to it one by one
	for _, r := range g.sortedRuns() {
		if r.seq <= stable {
			r.end(g.missed(g.node))
			r.forget()
		}
	}
	g.settle()
	g.raiseStable(stable)
}
