// Package collective runs the collectives of one node's ranks, on the plans of package schedule.
//
// A collective's life, a file each:
//
//	call.go      a rank's call is checked
//	pull.go      small inputs that clients hold back are fetched just before their turn
//	agree.go     when a node's ranks have all called, it votes, and all nodes reach one verdict
//	carry.go     small payloads came with the votes, and it ends here
//	execute.go   otherwise its steps begin in order, as the ranks' work areas allow
//	task.go      each waits for its inputs, is reduced, and is sent and drained
//	complete.go  it ends when every node's results are in its clients' memory
//
// When a daemon ends, restart.go takes the group up with the next, and retry.go has every node start the open collectives over.
// What they need for that is in stable.go, keep.go and final.go.
//
// Votes travel along the edges of topology.go, and chunks in the flows of exchange.go. sites.go says which nodes a plan takes to be near,
// and crossing.go paces what goes to distant ones.
//
// All state belongs to a group, and is guarded by that group's lock, which every exported method takes.
// A [Client] is called under it, and never calls back. The package reads no clock and starts no goroutine.
package collective

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

const (
	// A collective is charged its inline payloads, runCost, and neighborCost for each node with which it votes.
	// A group that passes either bound fails.
	runCost, neighborCost = 512, 64
	maxGroupStore         = 48 << 20
	MaxStore              = 96 << 20
)

// Runtime runs functions later, with no lock held.
type Runtime interface {
	// Go runs work, which may take a millisecond, beside whatever else is going on.
	Go(work func())
	// After runs f when the delay has passed.
	After(delay time.Duration, f func())
}

// Engine finds the group that a message from another node is for.
type Engine struct {
	flows   *flow.Layer
	path    flow.Path
	tracker *trace.Tracker
	runtime Runtime
	isNear  func(node string) bool

	groups sync.Map // of *group, by epoch
	stored atomic.Int64
}

// New returns an engine with no session, which takes the layer's messages.
// isNear reports whether the round trip to another node is that within a site, as far as is known.
func New(flows *flow.Layer, tracker *trace.Tracker, runtime Runtime, isNear func(node string) bool) *Engine {
	e := &Engine{flows: flows, path: flows.Path(), tracker: tracker, runtime: runtime, isNear: isNear}
	flows.Handle(flow.Collectives, e.handle)
	return e
}

// Stored returns the bytes charged for collectives in flight.
func (e *Engine) Stored() int { return int(e.stored.Load()) }

func (e *Engine) group(epoch uint64) *group {
	entry, _ := e.groups.Load(epoch)
	g, _ := entry.(*group)
	return g
}

func (e *Engine) handle(from flow.Message) error {
	m, err := parseMessage(from.Body)
	if err != nil {
		return err
	}
	g := e.group(m.epoch)
	if g == nil {
		return nil
	}
	node, member := g.nodeNumbers[from.Node]
	if !member || node == g.node {
		return fmt.Errorf("it holds no rank of the group with epoch %d", m.epoch)
	}

	g.owner.Lock()
	defer g.owner.Unlock()
	if g.lost[node] || len(g.ranks) == 0 {
		return nil // a node that was lost says again what matters once it has rejoined
	}
	return g.heard(node, m, from)
}

func (g *group) heard(node int, m message, from flow.Message) error {
	g.adopt(m.attempt)
	if m.attempt < g.attempt && m.kind.perAttempt() {
		return nil
	}

	switch m.kind {
	case kindOpen:
		g.runs[m.seq].acceptRequest(node, from)
		return nil
	case kindCounts:
		g.runs[m.seq].checkCounts(node, m.counts)
		return nil
	}

	edge, isNeighbor := g.edgeTo[node]
	if !isNeighbor {
		return fmt.Errorf("it is no neighbour of this node in the group with epoch %d", m.epoch)
	}
	switch m.kind {
	case kindVote:
		return g.heardVote(edge, m, from)
	case kindRecorded:
		return g.heardRecorded(edge, m.seq)
	case kindSucceeded:
		g.run(m.seq).prove()
	case kindFail:
		g.heardFail(edge, m)
	case kindBreak:
		g.heardBreak(m.failure)
	case kindStop:
		g.stop(m.seq, m.failure)
	case kindRollCall:
		g.heardRollCall(node, m.counts)
	case kindProgress:
		g.heardProgress(edge, m)
	case kindAbsent:
		return g.heardAbsent(edge, m)
	}
	return nil
}

// Down says that messages to and from a node may have been lost.
func (e *Engine) Down(node string, cause error) {
	var groups []*group
	for _, entry := range e.groups.Range {
		g, _ := entry.(*group)
		groups = append(groups, g)
	}
	slices.SortFunc(groups, func(a, b *group) int { return cmp.Compare(a.epoch, b.epoch) })
	for _, g := range groups {
		g.down(node, cause)
	}
}

func (g *group) down(name string, cause error) {
	node, member := g.nodeNumbers[name]
	if !member {
		return
	}
	g.owner.Lock()
	defer g.owner.Unlock()
	switch {
	case g.lost[node]:
	case len(g.runs) > 0:
		g.fail(g.rankFailure(proto.PeerLost, g.Ranks[node][0], fmt.Sprintf("was lost with its node: %v", cause)))
	case !g.tree && g.stoppedAt != 0:
		// The others may still reach that node, and would then wait for this one.
		g.tellNeighbors(g.stopMessage())
	}
}
