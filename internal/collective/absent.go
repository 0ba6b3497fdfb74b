package collective

// A collective that waits names the ranks that have not called it. In a flat group, votes and roll calls tell which those are.
// In a tree, a node tells each neighbour which are on its own side of their edge, for the oldest collective that has waited a while.

import (
	"fmt"
	"slices"
)

// absence is some ranks that have not called a run.
type absence struct {
	count  int
	lowest []int64 // in order, and no more than an error names
}

func (a *absence) add(other absence) {
	a.count += other.count
	a.lowest = append(a.lowest, other.lowest...)
	slices.Sort(a.lowest)
	a.lowest = a.lowest[:min(len(a.lowest), maxNamed)]
}

func (a *absence) addRank(rank int) { a.add(absence{1, []int64{int64(rank)}}) }

func (a *absence) equal(other absence) bool {
	return a.count == other.count && slices.Equal(a.lowest, other.lowest)
}

// absences is what has been heard and said of a run on one edge of a tree. Each is nil until then.
type absences struct{ heard, said *absence }

// absent returns the ranks that are known not to have called the run.
func (r *run) absent() absence {
	g := r.group
	all := r.absentFrom(g.node)
	for edge, node := range g.neighbors {
		switch {
		case r.absences != nil:
			all.add(r.absentBeyond(edge))
		case !g.tree && !r.votes.heard.has(edge):
			all.add(r.absentFrom(node))
		}
	}
	return all
}

func (r *run) absentFrom(node int) (a absence) {
	for _, rank := range r.group.Ranks[node] {
		if r.group.called[rank] < r.seq {
			a.addRank(rank)
		}
	}
	return a
}

// absentBeyond returns those on the far side of an edge of a tree.
func (r *run) absentBeyond(edge int) absence {
	g := r.group
	switch {
	case r.votes.heard.has(edge):
		return absence{}
	case r.absences[edge].heard != nil:
		return *r.absences[edge].heard
	case g.isChild(edge):
		// Had any rank there called, the child would have said something.
		return r.absentFromSubtree(g.neighbors[edge])
	}
	return absence{}
}

func (r *run) absentFromSubtree(node int) absence {
	all := r.absentFrom(node)
	for _, child := range childrenOf(node, len(r.group.Names)) {
		all.add(r.absentFromSubtree(child))
	}
	return all
}

// laggard returns the lowest rank that has not called the run, or -1. The run may be nil.
func (r *run) laggard() int {
	if r == nil {
		return -1
	}
	lowest := r.absent().lowest
	if len(lowest) == 0 {
		return -1
	}
	return int(lowest[0])
}

// reportAbsent follows each tick in a tree. A run must be the oldest at two of them, so that a busy group sends nothing.
func (g *group) reportAbsent() {
	r := g.oldestUndecided()
	switch {
	case r == nil:
	case r.seq != g.oldestAtTick:
		g.oldestAtTick = r.seq
		g.tickSoon()
	default:
		r.tellAbsent()
	}
}

// oldestUndecided returns the first run that has neither been agreed nor failed, or nil.
func (g *group) oldestUndecided() (oldest *run) {
	for _, r := range g.runs {
		undecided := !r.agreed && r.failure == nil
		if undecided && (oldest == nil || r.seq < oldest.seq) {
			oldest = r
		}
	}
	return oldest
}

func (r *run) trackAbsences() {
	if r.absences == nil {
		r.absences = make([]absences, len(r.group.neighbors))
	}
}

// tellAbsent tells each neighbour that needs to know, if the answer has changed.
func (r *run) tellAbsent() {
	g := r.group
	r.trackAbsences()
	beyond := make([]absence, len(g.neighbors))
	for edge := range beyond {
		beyond[edge] = r.absentBeyond(edge)
	}

	for edge, node := range g.neighbors {
		news := r.absentFrom(g.node)
		for other := range beyond {
			if other != edge {
				news.add(beyond[other])
			}
		}
		said := r.absences[edge].said
		if r.awaitsAbsences(edge) && (said == nil || !said.equal(news)) {
			r.absences[edge].said = &news
			g.tell(node, message{kind: kindAbsent, seq: r.seq, absent: news})
		}
	}
}

// awaitsAbsences holds for a parent that lacks this node's vote, and for a child that is known to wait.
func (r *run) awaitsAbsences(edge int) bool {
	if r.group.isChild(edge) {
		return r.votes.heard.has(edge) || r.absences[edge].heard != nil
	}
	return !r.votes.toldUp
}

func (g *group) heardAbsent(edge int, m message) error {
	ranks := len(g.NodeOf)
	unknown := func(rank int64) bool { return rank < 0 || rank >= int64(ranks) }
	wellFormed := m.absent.count <= ranks && len(m.absent.lowest) == min(m.absent.count, maxNamed)
	if !g.tree || !wellFormed || slices.ContainsFunc(m.absent.lowest, unknown) {
		return fmt.Errorf("its list of the ranks that have not called collective %d is impossible", m.seq)
	}

	r := g.run(m.seq)
	if r != nil {
		r.trackAbsences()
		r.absences[edge].heard = &m.absent
		g.tickSoon()
	}
	return nil
}
