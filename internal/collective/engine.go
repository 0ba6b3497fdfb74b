// Package collective runs the collectives of one node's ranks, on the plans of package schedule.
//
// A collective's life, a file each:
//
//	call.go     a rank's call is checked
//	agree.go    when a node's ranks have all called, it tells every other node, and all reach one verdict
//	pull.go     small inputs that clients hold back are fetched just before that
//	eager.go    small payloads came with that message, and it ends here
//	execute.go  otherwise its steps begin in order, as the ranks' work areas allow
//	task.go     each waits for its inputs, is reduced, and is sent and drained
//
// The [Engine] does no I/O and reads no clock. Its caller makes one call at a time, and its [Network] and [Client]s never call back into it.
package collective

import (
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/stripe"
	"p2pd/internal/trace"
	"p2pd/internal/wire"
)

const (
	// A collective is charged its inline payloads, runCost, and peerCost for each node. A group that passes either bound fails.
	runCost, peerCost = 512, 64
	maxGroupStore     = 48 << 20
	MaxStore          = 96 << 20

	// firstTransfer starts a range of transfer numbers that package transfer never reaches.
	firstTransfer = 1 << 62
)

// Network reaches the engines of other nodes. The methods are those of link.Endpoint.
type Network interface {
	Send(node string, msg []byte)
	Put(node string, c stripe.Chunk)
	Recall(node string, key stripe.Key)
	Expect(node string, key stripe.Key, memory []byte)
	Revoke(node string, key stripe.Key)
	Backlog(node string) int
	Unreachable(node string) error
}

// Client is told what its session's collectives need.
type Client interface {
	Pull(proto.Pull)
	Stage(proto.Stage)
	Result(proto.Result)
	Done(proto.Done)
}

// Engine holds every collective of one node.
type Engine struct {
	network Network
	tracker *trace.Tracker
	offload func(work, done func())

	groups       map[uint64]*group // by epoch
	lagging      map[*group]bool
	incoming     map[uint64]*stream
	outgoing     map[remoteTransfer]*stream
	lastTransfer uint64
	stored       int
	scratch      wire.Writer
}

type remoteTransfer struct {
	node     string
	transfer uint64
}

// New returns an engine with no session. offload must run work, which may take
// a millisecond, beside the engine's other calls, and later done as one of them.
func New(network Network, tracker *trace.Tracker, offload func(work, done func())) *Engine {
	return &Engine{
		network: network, tracker: tracker, offload: offload, lastTransfer: firstTransfer,
		groups: map[uint64]*group{}, lagging: map[*group]bool{}, incoming: map[uint64]*stream{}, outgoing: map[remoteTransfer]*stream{},
	}
}

// Stored returns the bytes charged for collectives in flight.
func (e *Engine) Stored() int { return e.stored }

// Message takes what another engine sent.
func (e *Engine) Message(node string, encoded []byte) error {
	m, err := parseMessage(encoded)
	g := e.groups[m.epoch]
	if err != nil || g == nil {
		return err
	}
	from, member := g.nodeNumbers[node]
	if !member || from == g.node {
		return fmt.Errorf("it holds no rank of the group with epoch %d", m.epoch)
	}
	if g.lost[from] {
		return nil // it says again what matters once it has rejoined
	}
	switch m.kind {
	case kindReady:
		return g.heardReady(from, m)
	case kindFail:
		g.heardFail(from, m)
	case kindBreak:
		g.collapse(m.failure)
	case kindCredit:
		return g.heardCredit(from, m)
	case kindRollCall:
		g.heardRollCall(from, m)
	}
	return nil
}

// Down says that messages to and from a node may have been lost.
func (e *Engine) Down(node string, cause error) {
	for _, g := range e.groups {
		if lost, member := g.nodeNumbers[node]; member && len(g.runs) > 0 && !g.lost[lost] {
			g.fail(failure{proto.PeerLost, fmt.Sprintf("%s was lost with its node: %v", g.who(g.Ranks[lost][0]), cause)})
		}
	}
}

func (e *Engine) tell(node string, m message) {
	e.scratch = m.append(e.scratch[:0])
	e.network.Send(node, e.scratch)
}

// Session is one attached client. An error from its methods, or its ranks', means that the client broke the protocol.
type Session struct {
	engine  *Engine
	client  Client
	regions *region.Table
	calls   map[uint64]*call
}

// Attach starts a session.
func (e *Engine) Attach(client Client, regions *region.Table) *Session {
	return &Session{engine: e, client: client, regions: regions, calls: map[uint64]*call{}}
}

// Cancel ends a collective at once, for every rank. It reports false if the operation is not one.
func (s *Session) Cancel(f proto.Cancel) bool {
	c := s.calls[f.Op]
	if c == nil {
		return false
	}
	who, own := c.rank.group.who(c.rank.number), failure{f.Code, f.Reason}
	others := failure{proto.Aborted, fmt.Sprintf("%s gave it up: %s", who, f.Reason)}
	if f.Reason == "" {
		own.reason = c.run.describe()
		others.reason = fmt.Sprintf("%s cancelled it: %s", who, own.reason)
	}
	if f.Code == proto.TimedOut {
		others = failure{proto.TimedOut, fmt.Sprintf("%s timed out: %s", who, own.reason)}
	}
	c.giveUp(own, others)
	return true
}
