package collective

import (
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
)

// run is one collective on this node. It outlives a failure until every node, and every rank here, has heard of it.
type run struct {
	group *group
	seq   uint64
	cost  int

	first     proto.Call // the first that was seen, with which all are compared
	firstRank int
	known     bool
	calls     map[int]*call // by rank
	arrived   int
	latest    int // the rank here that called last

	peers          []peer // by node, this one included
	readies, fails int
	balance        uint64 // summed over the nodes that are ready

	live, disputed, agreed bool
	failure                *failure
	kernel                 *reduce.Kernel
	execution              *execution
}

type peer struct {
	ready, failed, carried bool
	balance                uint64
	counts                 []int64
	payload                []byte
	stream                 *stream
}

// run returns nil for one that has ended, or that can no longer start.
func (g *group) run(seq uint64) *run {
	if g.runs[seq] == nil && seq > g.announced && g.fault == nil {
		r := &run{group: g, seq: seq, peers: make([]peer, len(g.Names)), calls: map[int]*call{}}
		g.runs[seq] = r
		r.charge(runCost + peerCost*len(r.peers))
	}
	return g.runs[seq]
}

// charge reports false if that has failed the group.
func (r *run) charge(cost int) bool {
	g, e := r.group, r.group.engine
	r.cost, g.stored, e.stored = r.cost+cost, g.stored+cost, e.stored+cost
	if g.stored <= maxGroupStore && (e.stored <= MaxStore || g.stored < maxGroupStore/maxLive) {
		return true
	}
	g.fail(failure{proto.Limit, fmt.Sprintf("node %q has no memory for more collectives in flight", g.Names[g.node])})
	return false
}

// end lets go of all memory, and tells the ranks here. A failure with no code is success.
func (r *run) end(f failure) {
	r.halt()
	for _, rank := range r.group.local() {
		if c := r.calls[rank]; c != nil && c.run != nil {
			c.finish(f)
		}
	}
	if clear(r.calls); r.live {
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
	r.end(failure{})
	r.forget()
}

func (r *run) tidy() {
	g := r.group
	if r.arrived == len(g.local()) && (g.fault != nil || r.fails == len(r.peers) && r.seq <= g.announced) {
		r.forget()
	}
}

func (r *run) forget() {
	g := r.group
	g.stored, g.engine.stored, r.cost = g.stored-r.cost, g.engine.stored-r.cost, 0
	delete(g.runs, r.seq)
}

// fold may run beside the engine's other calls.
func (r *run) fold(result reduce.Operand, operands []reduce.Operand) {
	r.group.engine.tracker.Reduce(trace.Operation(r.first.Kind), r.seq, int64(len(result.Data)), func() {
		r.kernel.Fold(result, operands, len(r.group.NodeOf))
	})
}

func (r *run) spec() schedule.Spec {
	var calls []*call
	for _, c := range r.calls {
		calls = append(calls, c)
	}
	spec := specFor(r.first, calls...)
	if r.kernel != nil {
		spec.Widening = r.kernel.Widening
	}
	return spec
}
