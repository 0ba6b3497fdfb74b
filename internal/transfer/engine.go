// Package transfer matches sends with receives and moves their bytes: order, credit, completion and cancellation.
//
// The [Engine] does no I/O, takes no lock and reads no clock. Its caller makes one call at a time,
// and its [Network] and [Client]s never call back into it. send.go is how a message leaves,
// receive.go how it arrives, and flow.go how both are paced and staged.
package transfer

import (
	"cmp"
	"fmt"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/internal/stripe"
	"p2pd/internal/wire"
)

const (
	// Operations and unmatched offers are charged their bytes plus entryCost. Past eagerBudget, offers are kept without
	// their inline data, which is then fetched like bulk. Past the other bounds they are refused, and before operations
	// are, since it takes receives to drain them. A rank or a client that holds less than reserve is not locked out by others.
	entryCost    = 512
	eagerBudget  = 32 << 20
	maxRankStore = 48 << 20
	maxOffers    = 96 << 20
	MaxStore     = 128 << 20
	reserve      = 64 << 10

	// When this much is waiting on the control stream to a node, offers go without their inline data. Then those with long
	// descriptions are refused, and then all. The stream's own limit, which would end every job there, is never reached.
	busyBacklog, longBacklog, fullBacklog = 8 << 20, 32 << 20, 48 << 20
)

// Network reaches the engines of other nodes, and this one's own. The methods are those of link.Endpoint.
type Network interface {
	Send(node string, msg []byte)
	Put(node string, c stripe.Chunk)
	Recall(node string, key stripe.Key)
	Expect(node string, key stripe.Key, memory []byte)
	Revoke(node string, key stripe.Key)
	Width(node string) int
	Appetite(node string, chunkSize int64) int64
	Backlog(node string) int
	Unreachable(node string) error
}

// Client is told what its session's operations need. Slices are valid only during the call.
type Client interface {
	Matched(proto.Matched)
	Copy(proto.Copy)
	Arrived(proto.Arrived)
	Done(proto.Done)
	// Behind reports whether the client has left so much unread that payloads should wait until it asks for them.
	Behind() bool
}

// Engine holds every transfer of one node.
type Engine struct {
	network Network
	limits  chunk.Limits

	ranks        map[rankID]*Rank
	outgoing     map[remoteTransfer]*flow
	incoming     map[uint64]*flow
	lastTransfer uint64
	stored       int
	scratch      wire.Writer
}

type rankID struct {
	epoch uint64
	rank  int
}

type remoteTransfer struct {
	node     string
	transfer uint64
}

// New returns an engine with no session.
func New(network Network, limits chunk.Limits) *Engine {
	return &Engine{
		network: network, limits: limits,
		ranks: map[rankID]*Rank{}, outgoing: map[remoteTransfer]*flow{}, incoming: map[uint64]*flow{},
	}
}

// Stored returns the bytes charged for operations and offers. It is 0 when there are none.
func (e *Engine) Stored() int { return e.stored }

// Message takes what another engine sent.
func (e *Engine) Message(node string, encoded []byte) error {
	m, err := parseMessage(encoded)
	if err != nil {
		return err
	}
	local, remote := m.dst, m.src
	if m.kind == kindCredit || m.kind == kindOutcome {
		local, remote = m.src, m.dst
	}
	r := e.ranks[rankID{m.epoch, local}]
	if r != nil && (!r.has(remote) || r.nodes[remote] != node) {
		return fmt.Errorf("it does not hold rank %d of group %q", remote, r.stream.Group)
	}
	// A rank that is not here has left, which the sender will hear, or has yet to resume, and is then offered it again.
	if r == nil || r.gone[remote] != "" || m.kind == kindOffer && r.away[node] {
		return nil
	}
	switch m.kind {
	case kindOffer:
		return r.offered(m)
	case kindWant:
		r.wanted(m)
	case kindWithdraw:
		r.withdrawn(m)
	case kindCredit:
		return r.credited(m)
	case kindOutcome:
		r.decided(m)
	case kindSever:
		r.Cut(remote, cmp.Or(m.reason, "is cut off"))
	}
	return nil
}

func (e *Engine) hasRoomFor(node string, description int) bool {
	backlog := e.network.Backlog(node)
	return backlog < longBacklog || backlog < fullBacklog && description < entryCost
}

func (e *Engine) tell(node string, m message) {
	e.scratch = m.append(e.scratch[:0])
	e.network.Send(node, e.scratch)
	if cap(e.scratch) > 2*proto.MaxInline {
		e.scratch = nil
	}
}
