package collective

import (
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
)

// run is one collective on this node.
//
//	gathering ─ all ranks here have called ─▶ voted ─ every node has ─▶ agreed ─ every node has recorded ─▶ forgotten
//	    └──────────────▶ failed ◀───────────────┘                          └─ any failure breaks the group
//
// The end of a daemon takes it back to where this node has yet to cast its vote, or to its end if it has succeeded elsewhere.
// One whose payloads came with the votes is forgotten as soon as it is agreed. One that has failed stays until every neighbour,
// and every rank here, has heard of that. The last vote may yet come, and then the group breaks too: some rank may have a result.
type run struct {
	group *group
	seq   uint64
	cost  int

	first     proto.Call // the first that was seen, with which all are compared
	firstRank int
	known     bool
	disputed  bool
	calls     map[int]*call // by rank, until they end
	arrived   int           // ranks here that have called or abstained
	latest    int           // the rank that called last, as far as is known here
	kernel    *reduce.Kernel

	votes       round
	ours        vote   // this node's own
	heard, said []vote // by edge
	live        bool   // it counts in group.live
	agreed      bool
	carried     bool // and has succeeded
	begun       bool // in an earlier attempt, which may have given output
	proven      bool // it has succeeded on some rank, so the ranks here have their outputs
	heardCost   int  // the part of cost that is for the votes that it has heard

	absences []absences // by edge of a tree, once it has waited a while

	failure *failure
	failed  edgeSet // the neighbours that have said so

	exchanges map[int]*exchange // by node
	execution *execution
	records   round
}

// run returns nil for one that has ended, or that can no longer start.
func (g *group) run(seq uint64) *run {
	if g.runs[seq] == nil && seq > g.announced && g.fault == nil {
		edges := len(g.neighbors)
		votes := make([]vote, 2*edges)
		r := &run{group: g, seq: seq, calls: map[int]*call{}, heard: votes[:edges], said: votes[edges:]}
		g.runs[seq] = r
		r.charge(runCost + neighborCost*(edges+1))
	}
	return g.runs[seq]
}

// charge reports false if that has failed the group.
func (r *run) charge(cost int) bool {
	g := r.group
	r.cost += cost
	g.stored += cost
	total := g.engine.stored.Add(int64(cost))

	// A group that holds next to nothing is not locked out by the others.
	modest := g.stored < maxGroupStore/maxLive
	if modest || g.stored <= maxGroupStore && total <= MaxStore {
		return true
	}
	node := g.Names[g.node]
	g.fail(failure{code: proto.Limit, reason: fmt.Sprintf("node %q has no memory for more collectives in flight", node), culprit: proto.AtNode(node)})
	return false
}

func (r *run) refund(cost int) {
	r.cost -= cost
	r.group.stored -= cost
	r.group.engine.stored.Add(-int64(cost))
}

// end lets go of all memory, and tells the ranks here. A failure with no code is success.
func (r *run) end(f failure) {
	r.halt()
	for _, rank := range r.group.local() {
		if c := r.calls[rank]; c != nil && c.run != nil {
			c.finish(f)
		}
	}
	clear(r.calls)
	if r.live {
		r.live = false
		r.group.live--
	}
}

func (r *run) noteStart() {
	for _, c := range r.calls {
		c.traced.Start()
	}
}

func (r *run) succeed() {
	r.keep()
	r.group.updateStable()
	r.end(failure{})
	r.forget()
}

// tidy forgets a run that has failed, if nobody will speak of it again.
func (r *run) tidy() {
	g := r.group
	allHaveFailed := r.failed == g.allEdges() && r.seq <= g.announced
	if r.arrived == len(g.local()) && (allHaveFailed || g.fault != nil) {
		r.forget()
	}
}

func (r *run) forget() {
	g := r.group
	r.refund(r.cost)

	delete(g.runs, r.seq)
	g.settle()
	g.reportAfter(writeDelay)
}

func (g *group) settle() {
	for g.settled < g.announced && g.runs[g.settled+1] == nil {
		g.settled++
	}
}

// fold needs no lock.
func (r *run) fold(result reduce.Operand, operands []reduce.Operand) {
	r.group.engine.tracker.Reduce(trace.Operation(r.first.Kind), r.seq, int64(len(result.Data)), func() {
		r.kernel.Fold(result, operands, len(r.group.NodeOf))
	})
}

// width returns the size of so many bytes of elements, as a partial result or not.
func (r *run) width(size int64, partial bool) int64 {
	if partial {
		return size * int64(r.kernel.Widening)
	}
	return size
}

func (r *run) kind() schedule.Kind { return schedule.Kind(r.first.Kind) }

func (r *run) spec() schedule.Spec {
	spec := specFor(r.first)
	if spec.Kind == schedule.AllToAll {
		spec = specFor(r.first, slices.Collect(maps.Values(r.calls))...)
	}
	if r.kernel != nil {
		spec.Widening = r.kernel.Widening
	}
	return spec
}
