package collective

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/schedule"
	"p2pd/internal/trace"
)

// group is what a node's ranks of one group share.
type group struct {
	engine *Engine
	epoch  uint64
	*schedule.Placement
	topology
	nodeNumbers map[string]int
	node        int
	siteNames   []string // by node
	namedSites  []int    // the same, as labels for a plan

	// owner guards what follows, and the group's ranks, runs and calls.
	owner  *flow.Owner
	ranks  []*Rank        // those here
	called map[int]uint64 // by rank: exact for those here, and from roll calls for the rest

	runs      map[uint64]*run
	announced uint64 // this node has voted for, or failed, every run up to this one
	settled   uint64 // and has forgotten every run up to this one
	agreed    uint64 // the last run that was, or that is known to have succeeded
	live      int    // runs that it has voted for and that have not ended
	stored    int
	holding   bool // some client has held an input back

	tickDue      bool
	reported     uint64 // the sum of the last roll call
	oldestAtTick uint64 // in a tree: the run that was waiting at the last tick

	executing   []*execution // in order
	held, freed int64        // bytes of their tasks, and bytes freed since a step last found no room
	cramped     bool         // that step's execution is, or it is paced
	crossing    int64        // a slot for each of their tasks that sends to a distant site

	// restart.go uses these.
	frozen    bool
	lost      map[int]bool   // nodes
	resumed   map[int]uint64 // until the ranks here are all back: how many collectives each had ended
	abandoned uint64         // see proto.Progress

	attempts
	stability
	kept      []keptVotes // in order
	keptBytes int

	fault     *failure // why no more collectives can start
	stoppedAt uint64   // if not 0, none can be agreed from this one on
	broken    bool     // none can end either, and the neighbours know so
}

// Rank is one session's place in one group.
type Rank struct {
	session *Session
	group   *group
	number  int
	stream  *trace.Stream
	calls   map[uint64]*call // by operation

	// These are positions in what has been queued for the client: the end of the last outcome, and see stability.
	answered, checkpoint uint64
	kept                 uint64 // the last collective that the client keeps
	released             func() // set while it lingers
}

// Open gives a session the rank that the stream names. nodes and sites hold each rank's node, and the name of its site.
// Calls of Open, Resume and [Rank.Close] for one group must not overlap.
func (s *Session) Open(stream *trace.Stream, nodes, sites []string) *Rank {
	g := s.engine.groupFor(stream, nodes, sites)
	g.owner.Lock()
	defer g.owner.Unlock()
	return s.open(g, stream)
}

func (e *Engine) groupFor(stream *trace.Stream, nodes, sites []string) *group {
	if g := e.group(stream.Epoch); g != nil {
		return g
	}
	g := &group{
		engine: e, epoch: stream.Epoch, Placement: schedule.Place(nodes), nodeNumbers: map[string]int{},
		owner: e.flows.NewOwner(), called: map[int]uint64{}, runs: map[uint64]*run{}, lost: map[int]bool{},
	}
	for number, name := range g.Names {
		g.nodeNumbers[name] = number
		g.siteNames = append(g.siteNames, sites[g.Ranks[number][0]])
	}
	g.namedSites = siteNumbers(g.siteNames)
	g.node = g.NodeOf[stream.Rank]
	g.topology = newTopology(g.node, len(g.Names))
	g.sides = make([]side, len(g.neighbors))
	e.groups.Store(g.epoch, g)
	return g
}

// open needs the group's lock.
func (s *Session) open(g *group, stream *trace.Stream) *Rank {
	stream.SetLaggard(func(seq uint64) int {
		g.owner.Lock()
		defer g.owner.Unlock()
		return g.runs[seq].laggard()
	})
	r := &Rank{session: s, group: g, number: stream.Rank, stream: stream, calls: map[uint64]*call{}}
	g.ranks = append(g.ranks, r)
	return r
}

// Owner returns the lock of the rank's group, so that a burst of requests can cork it.
func (r *Rank) Owner() *flow.Owner { return r.group.owner }

// lock takes the group's lock.
func (r *Rank) lock() *group {
	r.group.owner.Lock()
	return r.group
}

func (r *Rank) unlock() { r.group.owner.Unlock() }

// Close ends the rank's collectives for the given reason. farewell completes, for the others, a sentence that starts with this rank.
func (r *Rank) Close(reason, farewell string) {
	g := r.lock()
	defer r.unlock()
	own := failure{code: proto.Cancelled, reason: reason}
	others := g.rankFailure(proto.PeerLost, r.number, farewell)
	for _, c := range r.sortedCalls() {
		if c.run != nil {
			c.giveUp(own, others)
		}
	}
	if g.tree && farewell != "" {
		g.stop(g.announced+1, others)
	}

	r.release()
	g.ranks = slices.DeleteFunc(g.ranks, func(other *Rank) bool { return other == r })
	if len(g.ranks) == 0 {
		g.collapse(own)
		g.engine.groups.Delete(g.epoch)
	}
}

// Called returns the number of the last collective that the rank has called, or abstained from.
func (r *Rank) Called() uint64 {
	g := r.lock()
	defer r.unlock()
	return g.called[r.number]
}

func (r *Rank) sortedCalls() (calls []*call) {
	for _, id := range slices.Sorted(maps.Keys(r.calls)) {
		calls = append(calls, r.calls[id])
	}
	return calls
}

// Gone says that a rank is no more. Collectives that it may have finished go on: if it had not, its node says so.
// If that node is a neighbour, the news must not overtake what it has said.
func (r *Rank) Gone(rank int, cause string) {
	g := r.lock()
	defer r.unlock()
	f := g.rankFailure(proto.PeerLost, rank, cause)
	g.stop(g.announced+1, f)

	edge, isNeighbor := g.edgeTo[g.NodeOf[rank]]
	for _, run := range g.sortedRuns() {
		switch {
		case !isNeighbor || run.failure != nil:
		case !run.votes.heard.has(edge):
			g.stop(run.seq, f)
		case run.agreed && !run.records.heard.has(edge):
			g.fail(f)
			return
		}
	}
}

// Fail ends the group's collectives for good, on every node.
func (r *Rank) Fail(reason string, culprit proto.Culprit) {
	g := r.lock()
	defer r.unlock()
	g.fail(failure{code: proto.PeerLost, reason: reason, culprit: culprit})
}

// stop says that no collective from the given one on can be agreed. Earlier ones go on.
// Nodes of a flat group each learn that by themselves. In a tree it is passed on.
func (g *group) stop(from uint64, f failure) {
	from = min(from, g.announced+1)
	if g.fault == nil {
		g.fault = &f
		g.releaseRanks()
	}
	isNews := !g.broken && (g.stoppedAt == 0 || from < g.stoppedAt)
	if isNews {
		g.stoppedAt = from
	}
	if isNews && g.tree {
		g.tellNeighbors(g.stopMessage())
	}

	for _, r := range g.sortedRuns() {
		switch {
		case r.failure != nil:
			r.tidy()
		case r.live && g.mustRepeat:
			// This node will now never cast that vote again, and the others may be waiting for it.
			g.fail(f)
			return
		case r.seq < from:
		case r.agreed || r.begun:
			// Some node's vote has counted, and it has since dropped the run, or lost it in a restart.
			g.fail(f)
			return
		default:
			r.end(f)
			r.forget()
		}
	}
}

func (g *group) stopMessage() message {
	return message{kind: kindStop, seq: g.stoppedAt, failure: *g.fault}
}

// fail ends the group's collectives for good, on every node. Some rank may hold output that another lacks.
func (g *group) fail(f failure) {
	if !g.broken {
		g.tellNeighbors(message{kind: kindBreak, failure: f})
	}
	g.collapse(f)
}

func (g *group) heardBreak(f failure) {
	if g.tree {
		g.fail(f)
	} else {
		g.collapse(f) // every node has heard it
	}
}

const mustRejoin = "the group must be joined again"

// collapse is fail on this node alone.
func (g *group) collapse(f failure) {
	g.broken = true
	switch {
	case g.fault != nil:
	case f.code == proto.PeerLost:
		g.fault = &f
	default:
		reason := "an earlier collective failed midway, so " + mustRejoin + ": " + f.reason
		g.fault = &failure{code: proto.Aborted, reason: reason, culprit: f.culprit}
	}
	g.releaseRanks()

	// A call that came just before this news must say what one that comes just after it does.
	if f.code == proto.Aborted && !strings.Contains(f.reason, mustRejoin) {
		f.reason += "; " + mustRejoin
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

func (g *group) encode(m message) []byte {
	m.epoch, m.attempt = g.epoch, g.attempt
	return flow.Encode(g.owner, m)
}

func (g *group) tell(node int, m message) {
	if !g.lost[node] {
		g.owner.Send(g.Names[node], flow.Collectives, g.encode(m))
	}
}

func (g *group) tellNeighbors(m message) { g.tellEach(g.neighbors, m) }

func (g *group) tellEach(nodes []int, m message) {
	for _, node := range nodes {
		g.tell(node, m)
	}
}

func (g *group) local() []int { return g.Ranks[g.node] }

func (g *group) who(rank int) string {
	return fmt.Sprintf("rank %d on node %q", rank, g.Names[g.NodeOf[rank]])
}
