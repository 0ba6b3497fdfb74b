package collective

import (
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/proto"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
)

// group is what a node's ranks of one group share.
type group struct {
	engine *Engine
	epoch  uint64
	*schedule.Placement
	nodeNumbers map[string]int
	node        int
	open        int      // local ranks
	called      []uint64 // by rank: exact for those here, and from roll calls for the rest

	runs      map[uint64]*run
	announced uint64 // the other nodes have been sent a ready or a failure for every run up to this one
	live      int    // runs that are announced and have not ended
	agreed    uint64 // the last run that was
	stored    int
	holding   bool   // some client has held an input back
	reported  uint64 // the sum of the last roll call

	executing   []*execution // in order
	held, freed int64        // bytes of their tasks, and bytes freed since a step last found no room

	frozen  bool
	lost    map[int]bool   // nodes
	resumed map[int]uint64 // until the ranks here are all back: how many collectives each had ended

	fault  *failure // why no more collectives can start
	broken bool     // the other nodes have been told so
}

// Rank is one session's place in one group.
type Rank struct {
	session *Session
	group   *group
	number  int
	stream  *trace.Stream
}

// Open gives a session the rank that the stream names. nodes holds each rank's node.
func (s *Session) Open(stream *trace.Stream, nodes []string) *Rank {
	epoch, rank := stream.Epoch, stream.Rank
	g := s.engine.groups[epoch]
	if g == nil {
		g = &group{
			engine: s.engine, epoch: epoch, Placement: schedule.Place(nodes), nodeNumbers: map[string]int{},
			called: make([]uint64, len(nodes)), runs: map[uint64]*run{}, lost: map[int]bool{},
		}
		for number, name := range g.Names {
			g.nodeNumbers[name] = number
		}
		g.node = g.NodeOf[rank]
		s.engine.groups[epoch] = g
	}
	g.open++
	stream.SetLaggard(g.laggard)
	return &Rank{session: s, group: g, number: rank, stream: stream}
}

// Close ends the rank's collectives for the given reason. farewell completes, for the others, a sentence that starts with this rank.
func (r *Rank) Close(reason, farewell string) {
	g := r.group
	for _, c := range r.calls() {
		if c.run != nil {
			c.giveUp(failure{proto.Cancelled, reason}, failure{proto.PeerLost, g.who(r.number) + " " + farewell})
		}
	}
	if g.open--; g.open == 0 {
		g.collapse(failure{proto.Cancelled, reason})
		delete(g.engine.groups, g.epoch)
		delete(g.engine.lagging, g)
	}
}

// Called returns the number of the last collective that the rank has called, or abstained from.
func (r *Rank) Called() uint64 { return r.group.called[r.number] }

func (r *Rank) calls() (calls []*call) {
	for _, id := range slices.Sorted(maps.Keys(r.session.calls)) {
		if c := r.session.calls[id]; c.rank == r {
			calls = append(calls, c)
		}
	}
	return calls
}

// Gone says that a rank is no more. Collectives that it may have finished go on: if it had not, its node says so.
func (r *Rank) Gone(rank int, cause string) {
	g := r.group
	f := failure{proto.PeerLost, g.who(rank) + " " + cause}
	if g.fault == nil {
		g.fault = &f
	}
	for _, run := range g.sortedRuns() {
		if run.failure != nil {
			run.tidy()
		} else if !run.peers[g.node].ready || !run.peers[g.NodeOf[rank]].ready {
			run.end(f)
			run.forget()
		}
	}
}

// fail ends the group's collectives for good, on every node. Some rank may hold output that another lacks.
func (g *group) fail(f failure) {
	if !g.broken {
		g.broadcast(message{kind: kindBreak, failure: f})
	}
	g.collapse(f)
}

func (g *group) collapse(f failure) {
	if g.broken = true; g.fault == nil {
		g.fault = &f
		if f.code != proto.PeerLost {
			g.fault = &failure{proto.Aborted, "an earlier collective failed midway, so the group must be joined again: " + f.reason}
		}
	}
	for _, r := range g.sortedRuns() {
		r.end(f)
		r.forget()
	}
}

func (g *group) sortedRuns() (runs []*run) {
	for _, seq := range slices.Sorted(maps.Keys(g.runs)) {
		runs = append(runs, g.runs[seq])
	}
	return runs
}

func (g *group) tell(node int, m message) {
	if m.epoch = g.epoch; !g.lost[node] {
		g.engine.tell(g.Names[node], m)
	}
}

func (g *group) broadcast(m message) {
	for node := range g.Names {
		if node != g.node {
			g.tell(node, m)
		}
	}
}

func (g *group) local() []int { return g.Ranks[g.node] }

func (g *group) who(rank int) string {
	return fmt.Sprintf("rank %d on node %q", rank, g.Names[g.NodeOf[rank]])
}
