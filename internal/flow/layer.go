package flow

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"p2pd/internal/stripe"
)

// Network is the links to all nodes, this one included. The methods are those of link.Endpoint.
// None of them waits, or calls back into the layer.
type Network interface {
	Send(node string, msg []byte)
	Flush(node string)
	Put(node string, c stripe.Chunk)
	Recall(node string, key stripe.Key)
	Expect(node string, key stripe.Key, memory []byte)
	Revoke(node string, key stripe.Key)
	Path
}

// Path describes the way to a node.
type Path interface {
	// Width is the number of links over which chunks are spread.
	Width(node string) int
	// Window is how many bytes, in chunks of the given size, keep those links busy.
	Window(node string, chunkSize int64) int64
	// InFlight is twice their rate times the round trip.
	InFlight(node string) int64
	// BandwidthDelay is what their paths have been measured to carry in a round trip, or 0.
	BandwidthDelay(node string) int64
	// Backlog is how many bytes of control messages the node has not acknowledged.
	Backlog(node string) int
	// Unreachable says what is wrong with the way, if anything is.
	Unreachable(node string) error
}

// Message is a user's body from another node. It is valid only during the handler's call.
type Message struct {
	Node string
	Body []byte

	kind    kind
	flow    uint64
	advance int64
}

// Offers reports whether the message opens a flow toward this node, which [In.Accept] takes up.
func (m Message) Offers() bool { return m.kind == kindOffer }

// Requests reports whether the message opens a flow from this node, which [Out.Accept] takes up.
func (m Message) Requests() bool { return m.kind == kindRequest }

// Listener is a [Source] or a [Sink] that exchanges messages of its own about its flow, and must know if they are lost.
type Listener interface {
	// Heard takes what the other end gave to Tell. An error means that it broke the protocol.
	Heard(body []byte) error
	// Lost says that the links to the other end have failed. The flow will make no more progress.
	Lost(cause error)
}

// Layer is one node's flows. Its methods take the links' events, and are safe for concurrent use.
type Layer struct {
	network  Network
	limits   Limits
	handlers [users]func(Message) error
	peers    sync.Map // of *peer, by name
	lastFlow atomic.Uint64
	spare    budget
}

// New returns a layer with no flows. first must be above the number of any flow of an earlier run of this node.
func New(network Network, limits Limits, first uint64) *Layer {
	l := &Layer{network: network, limits: limits, spare: budget{limit: limits.Spare}}
	l.lastFlow.Store(first &^ 1)
	return l
}

// Handle names the function that takes a user's messages. It must be called before any arrive.
// They come in order for each node, with no lock held. A flow that the function does not accept is closed.
func (l *Layer) Handle(user User, handler func(Message) error) { l.handlers[user] = handler }

// Decline finishes the flow that a message offers, with no owner to take it up. Only its handler may call this.
func (l *Layer) Decline(m Message, why Outcome) {
	p := l.lockPeer(m.Node)
	p.send(frame{kind: kindOutcome, flow: m.flow, outcome: why})
	p.mu.Unlock()
	p.Flush()
}

// Path describes the way to other nodes.
func (l *Layer) Path() Path { return l.network }

// SpareBytes returns the size of the spare buffers in use.
func (l *Layer) SpareBytes() int64 { return l.spare.used.Load() }

// Open returns the number of flows that have not been closed.
func (l *Layer) Open() (flows int) {
	for _, entry := range l.peers.Range {
		p, _ := entry.(*peer)
		p.mu.Lock()
		flows += len(p.ins) + len(p.outs)
		p.mu.Unlock()
	}
	return flows
}

// Message takes a control message, less its first byte. An error means that the node broke the protocol.
func (l *Layer) Message(node string, encoded []byte) error {
	f, err := parseFrame(encoded)
	if err != nil {
		return err
	}
	switch f.kind {
	case kindMessage, kindOffer, kindRequest:
		return l.deliver(node, f)
	case kindCredit, kindOutcome, kindToSource:
		l.withOut(node, f.flow, func(out *Out) { err = out.heard(f) })
	default:
		l.withIn(node, f.flow, func(in *In) { err = in.heard(f) })
	}
	return err
}

func (l *Layer) deliver(node string, f frame) error {
	if f.kind == kindOffer {
		defer l.peer(node).announce(f.flow)
	}
	handler := l.handlers[f.user]
	if handler == nil {
		return nil
	}
	return handler(Message{Node: node, Body: f.body, kind: f.kind, flow: f.flow, advance: f.chunks})
}

// Arriving finds memory for a chunk that the links do not expect. If there is none, it reports whether the chunk is needed later.
func (l *Layer) Arriving(node string, key stripe.Key, length int) (wanted bool) {
	p := l.lockPeer(node)
	if p.ins[key.Flow] == nil {
		defer p.mu.Unlock()
		return p.arrivingUnannounced(key, length)
	}
	p.mu.Unlock()
	l.withIn(node, key.Flow, func(in *In) { wanted = in.arriving(key.Index, length) })
	return wanted
}

// Landed says that an expected chunk is whole in its memory.
func (l *Layer) Landed(node string, key stripe.Key) {
	p := l.lockPeer(node)
	if p.ins[key.Flow] == nil {
		defer p.mu.Unlock()
		p.unannounced[key.Flow].land(key.Index)
		return
	}
	p.mu.Unlock()
	l.withIn(node, key.Flow, func(in *In) { in.landed(key.Index) })
}

// Sent says that the receiver needs no more of a chunk.
func (l *Layer) Sent(node string, key stripe.Key) {
	l.withOut(node, key.Flow, func(out *Out) { out.sent(key.Index) })
}

// Refused says that the receiver had no memory for a chunk.
func (l *Layer) Refused(node string, key stripe.Key) {
	l.withOut(node, key.Flow, func(out *Out) { out.refused(key.Index) })
}

// Down says that the links to a node have failed, with all that they held. Its flows stay open until their owners close them.
func (l *Layer) Down(node string, cause error) {
	p := l.lockPeer(node)
	for flow := range p.unannounced {
		p.dropUnannounced(flow)
	}
	p.announced = 0 // its next run may have a clock that is behind
	ins, outs := slices.Sorted(maps.Keys(p.ins)), slices.Sorted(maps.Keys(p.outs))
	p.mu.Unlock()

	tell := func(end any) {
		if listener, listens := end.(Listener); listens {
			listener.Lost(cause)
		}
	}
	for _, flow := range ins {
		l.withIn(node, flow, func(in *In) { tell(in.sink) })
	}
	for _, flow := range outs {
		l.withOut(node, flow, func(out *Out) { tell(out.source) })
	}
}

// Forget drops what is kept for a node that has left the cluster, unless it has flows.
func (l *Layer) Forget(node string) {
	p := l.lockPeer(node)
	defer p.mu.Unlock()
	if len(p.ins)+len(p.outs) > 0 {
		return
	}
	for flow := range p.unannounced {
		p.dropUnannounced(flow)
	}
	p.forgotten = true
	l.peers.Delete(node)
}

// withIn runs act under the owner's lock, if the flow is open.
func (l *Layer) withIn(node string, flow uint64, act func(*In)) {
	p := l.lockPeer(node)
	found := p.ins[flow]
	p.mu.Unlock()
	if found == nil {
		return
	}
	found.owner.Lock()
	defer found.owner.Unlock()
	if found.open {
		act(found)
	}
}

// withOut is the same for the other direction.
func (l *Layer) withOut(node string, flow uint64, act func(*Out)) {
	p := l.lockPeer(node)
	found := p.outs[flow]
	p.mu.Unlock()
	if found == nil {
		return
	}
	found.owner.Lock()
	defer found.owner.Unlock()
	if found.open {
		act(found)
	}
}
