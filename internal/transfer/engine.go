// Package transfer matches sends with receives, in order, and opens a flow for each.
//
// send.go is how a message leaves, and receive.go how it arrives. Package flow moves the bytes.
// restart.go takes messages up after a daemon has ended, and linger.go keeps a rank that leaves until that is safe.
//
// All state belongs to a [Session], and is guarded by that session's lock, which every exported method takes.
// A [Client] is called under it, and never calls back. The package reads no clock and starts no goroutine.
package transfer

import (
	"fmt"
	"sync"
	"sync/atomic"

	"p2pd/chunk"
	"p2pd/internal/flow"
	"p2pd/internal/proto"
)

const (
	// Operations and unmatched offers are charged their bytes plus entryCost. Past inlineBudget, offers are kept without
	// their inline data, which is then fetched like bulk. Past the other bounds they are refused, and before operations
	// are, since it takes receives to drain them. A rank or a client that holds less than reserve is not locked out by others.
	entryCost    = 512
	inlineBudget = 32 << 20
	maxRankStore = 48 << 20
	maxOffers    = 96 << 20
	MaxStore     = 128 << 20
	reserve      = 64 << 10

	// When this much is waiting on the control stream to a node, offers go without their inline data, and then even
	// without tiny data. Then those with long descriptions are refused, and then all. So the stream's own limit, which
	// would end every job there, is never reached.
	busyBacklog, tinyBacklog, longBacklog, fullBacklog = 8 << 20, 24 << 20, 32 << 20, 48 << 20
)

// dataCost is what inline data is charged. A tiny payload is free: it at most doubles what its entry takes,
// and fetching it later would cost more than the whole message does.
func dataCost(data []byte) int { return max(0, len(data)-proto.MaxTiny) }

// Client is told what its session's operations need. Slices are valid only during the call.
type Client interface {
	// Writer sends the frames that the other methods have queued.
	flow.Writer
	flow.Client
	Matched(proto.Matched)
	Arrived(proto.Arrived)
	Rewind(proto.Rewind)
	Done(proto.Done)
	// Queued is how many bytes of frames there have been. Written is how many of them the daemon's end cannot take back.
	Queued() uint64
	Written() uint64
	// Behind reports whether the client has left so much unread that payloads should wait until it asks for them.
	Behind() bool
}

// Engine finds the rank that a message from another node is for.
type Engine struct {
	flows  *flow.Layer
	path   flow.Path
	limits chunk.Limits

	ranks  sync.Map // of *Rank, by rankID
	stored atomic.Int64
}

type rankID struct {
	epoch uint64
	rank  int
}

// New returns an engine with no session, which takes the layer's messages.
func New(flows *flow.Layer, limits chunk.Limits) *Engine {
	e := &Engine{flows: flows, path: flows.Path(), limits: limits}
	flows.Handle(flow.Messages, e.handle)
	return e
}

// Stored returns the bytes charged for operations and offers. It is 0 when there are none.
func (e *Engine) Stored() int { return int(e.stored.Load()) }

func (e *Engine) handle(from flow.Message) error {
	m, err := parseMessage(from.Body)
	if err != nil {
		return err
	}

	// A rank that is not here has left, which the sender will hear, or has yet to resume, and is then offered it again.
	entry, _ := e.ranks.Load(rankID{m.epoch, m.dst})
	r, found := entry.(*Rank)
	if !found {
		e.answerForAbsent(m, from.Node)
		return nil
	}
	if !r.has(m.src) || r.nodes[m.src] != from.Node {
		return fmt.Errorf("it does not hold rank %d of group %q", m.src, r.stream.Group)
	}

	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	switch {
	case m.kind == kindOffer && !from.Offers():
		return fmt.Errorf("its offer of message %d opens no flow", m.seq)
	case r.closed || r.gone[m.src] != nil || r.away[from.Node]:
	case m.kind == kindOffer:
		return r.offered(m, from)
	case m.kind == kindOffered:
		r.heardOffered(m)
	case m.kind == kindLeaving:
		r.heardLeaving(m.src)
	default:
		r.heardSettled(m)
	}
	return nil
}

func (e *Engine) tooBusyFor(node string, payload int64) bool {
	switch {
	case payload == 0:
		return false
	case payload <= proto.MaxTiny:
		return e.path.Backlog(node) >= tinyBacklog
	default:
		return e.path.Backlog(node) >= busyBacklog
	}
}

func (e *Engine) hasRoomFor(node string, description int) bool {
	backlog := e.path.Backlog(node)
	return backlog < longBacklog || backlog < fullBacklog && description < entryCost
}
