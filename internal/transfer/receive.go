package transfer

// How a message arrives:
//
//	offered, Recv  whichever comes second pairs the offer with the receive, and the client is told
//	Accept         the client says where the bytes go, unless they came with the offer
//	begin          each chunk gets a slot, and the sender gets credit for it
//	crossed        the chunk has landed; the client is asked to drain it, unless it is in the tensor already
//	Delivered      the client has every byte, which completes both ends

import (
	"bytes"
	"cmp"
	"fmt"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/internal/stripe"
	"p2pd/internal/trace"
)

// offer is a message that another rank wants to send.
type offer struct {
	name
	tag        int64
	plan       chunk.Plan
	window     int64
	inline     bool
	meta, data []byte
	cost       int

	bySource, byTag place
	recv            *recv
}

type recv struct {
	operation
	flow
	waiting  place
	offer    *offer
	credited int64
	// handedOver says that the client has, or is about to read, every byte. From then on only it decides the outcome.
	handedOver bool
}

// Recv posts a receive.
func (r *Rank) Recv(f proto.Recv) error {
	op := &recv{operation: operation{id: f.Op, rank: r, peer: f.Src, tag: f.Tag, cost: entryCost}}
	op.traced.Operation = trace.Recv
	if ok, err := r.session.admit(&op.operation, 0); !ok {
		return err
	}
	r.session.recvs[f.Op] = op
	key := envelope{f.Src, f.Tag}
	switch o := r.match.offers.first(key); {
	case o != nil && !r.frozen:
		op.pair(o)
	case f.Src == proto.AnySource && r.broken != "":
		op.finish(proto.PeerLost, r.broken)
	default:
		op.waiting = r.match.recvs.join(key, op)
	}
	return nil
}

func (r *Rank) offered(m message) error {
	p, e := r.peer(m.src), r.engine
	if m.doubtful && m.seq <= p.matched {
		r.sever(m.src, r.nodes[m.src], r.nodes[r.rank])
		return nil
	}
	if p.offers[m.seq] != nil {
		return fmt.Errorf("it offered message %d twice", m.seq)
	}
	o := &offer{name: m.name, tag: m.tag, plan: m.plan, window: m.window, inline: m.inline, meta: m.meta, data: m.data}
	if op := r.match.recvFor(m.src, m.tag); op != nil && !r.frozen {
		p.offers[m.seq] = o
		op.pair(o)
		return nil
	}
	if e.stored > eagerBudget && len(o.data) > 0 {
		o.inline, o.data = false, nil
	}
	cost := entryCost + len(o.meta) + len(o.data)
	reason := ""
	switch total := e.stored + cost; {
	case r.stored+cost > maxRankStore:
		reason = r.who(r.rank) + " has too many unreceived messages waiting for it"
	case total > MaxStore || total > maxOffers && r.stored+cost > reserve:
		reason = fmt.Sprintf("the daemon of node %q holds too many unreceived messages, for all of its ranks together", r.nodes[r.rank])
	}
	if reason != "" {
		e.tell(r.nodes[m.src], message{kind: kindOutcome, name: m.name, code: proto.Limit, reason: reason})
		return nil
	}
	o.meta, o.data = bytes.Clone(o.meta), bytes.Clone(o.data)
	r.charge(o, cost)
	p.offers[m.seq] = o
	r.match.addOffer(o)
	return nil
}

func (r *Rank) charge(o *offer, cost int) {
	r.stored += cost - o.cost
	r.engine.stored += cost - o.cost
	o.cost = cost
}

func (r *Rank) discard(o *offer) {
	r.match.removeOffer(o)
	r.charge(o, 0)
	delete(r.peer(o.src).offers, o.seq)
}

func (op *recv) pair(o *offer) {
	r := op.rank
	r.match.recvs.leave(&op.waiting)
	r.match.removeOffer(o)
	r.charge(o, 0)
	op.offer, o.recv = o, op
	p := r.peer(o.src)
	p.matched = max(p.matched, o.seq)
	if len(o.data) > 0 && r.session.client.Behind() {
		o.inline, o.data = false, nil
	}
	op.peer, op.node, op.plan, op.handedOver = o.src, r.nodes[o.src], o.plan, o.inline
	op.traced.Identify(o.seq, o.plan.Size)
	if op.traced.Meet(o.src); o.inline {
		op.traced.Start()
	}
	r.session.client.Matched(proto.Matched{Op: op.id, Src: o.src, Seq: o.seq, Size: o.plan.Size, Inline: o.inline, Meta: o.meta, Data: o.data})
	o.meta, o.data = nil, nil
}

// Accept says where a matched receive's bytes go.
func (s *Session) Accept(f proto.Accept) error {
	op := s.recvs[f.Op]
	if op == nil || op.pipe != nil {
		return nil // it has failed meanwhile, or this is a repeat
	}
	if op.offer == nil || op.handedOver {
		return fmt.Errorf("receive %d has nothing to accept", f.Op)
	}
	s.in.staging = s.regions.Staging(proto.UseRecvStaging)
	b, err := s.regions.Locate(f.Place, op.plan.Size, s.in.staging)
	if err != nil {
		return err
	}
	s.engine.lastTransfer++
	op.transfer = s.engine.lastTransfer
	s.engine.incoming[op.transfer] = &op.flow
	op.open(op, &op.rank.peer(op.peer).in, b)
	op.widen()
	return nil
}

func (r *Rank) wanted(m message) {
	if o := r.peer(m.src).offers[m.seq]; o != nil {
		if o.window = m.window; o.recv != nil && o.recv.pipe != nil && !o.recv.closed {
			o.recv.widen()
		}
	}
}

// widen gives half as much again as the sender's links hold, since credit takes a trip of its own and goes in batches.
func (op *recv) widen() {
	op.pipe.setWindow(min(op.offer.window, maxWindow) * 3 / 2)
	op.allow(op.plan.Count)
}

func (op *recv) begin(offset int64, s slot) {
	s.lent = true
	op.slots[offset] = s
	op.traced.Start()
	op.rank.engine.network.Expect(op.node, op.key(offset), s.memory)
}

func (op *recv) begunAll() {
	if op.credited < op.begun {
		op.credited = op.begun
		op.rank.engine.tell(op.node, message{kind: kindCredit, name: op.offer.name, transfer: op.transfer, chunks: op.begun})
	}
}

// Landed says that an expected chunk is whole in its memory.
func (e *Engine) Landed(key stripe.Key) {
	if f := e.incoming[key.Flow]; f != nil && f.slots[key.Index].lent {
		f.owner.crossed(key.Index)
	}
}

func (op *recv) crossed(offset int64) {
	client, s := op.rank.session.client, op.slots[offset]
	s.lent = false
	op.slots[offset] = s
	op.moved += int64(len(s.memory))
	if op.Staged {
		client.Copy(proto.Copy{Op: op.id, Offset: offset, Length: int64(len(s.memory)), Slot: s.at})
	} else {
		op.drained(offset)
	}
	if op.moved == op.plan.Size {
		op.handedOver = true
		client.Arrived(proto.Arrived{Op: op.id})
	}
}

func (op *recv) drained(offset int64) {
	if s, begun := op.slots[offset]; !begun || s.lent {
		return
	}
	op.free(offset)
	// Waiting until a quarter of the window is free lets one credit cover several chunks.
	if p := op.pipe; p.held <= p.window-p.window/4 {
		p.side.pump()
	}
}

// Delivered completes a receive and its send.
func (s *Session) Delivered(f proto.Delivered) error {
	op := s.recvs[f.Op]
	if op == nil {
		return nil
	}
	if !op.handedOver {
		return fmt.Errorf("receive %d cannot have been delivered yet", f.Op)
	}
	op.conclude(proto.OK, "")
	op.finish(proto.OK, "")
	return nil
}

func (op *recv) cancel(code proto.Code, reason string) {
	r := op.rank
	impatient := code == proto.Cancelled || code == proto.TimedOut
	switch {
	case op.offer == nil:
		op.finish(code, cmp.Or(reason, op.describe()))
	case impatient && op.handedOver: // too late: Delivered is on its way
	case impatient:
		op.conclude(proto.Aborted, fmt.Sprintf("%s gave its receive up (%v) after %s", r.who(r.rank), code, op.progress()))
		op.finish(code, cmp.Or(reason, op.describe()))
	case code == proto.Mismatch:
		op.conclude(code, reason)
		op.finish(code, reason)
	default:
		op.conclude(proto.Aborted, fmt.Sprintf("%s failed: %s", r.who(r.rank), reason))
		op.finish(code, reason)
	}
}

func (r *Rank) withdrawn(m message) {
	o := r.peer(m.src).offers[m.seq]
	switch {
	case o == nil: // the outcome is on its way
	case o.recv == nil:
		reason := r.who(r.rank) + " has posted no matching receive"
		if len(r.peer(m.src).sends) > 0 {
			reason += ", and is itself waiting to send to this rank"
		}
		r.engine.tell(r.nodes[m.src], message{kind: kindOutcome, name: m.name, code: proto.Cancelled, reason: reason})
		r.discard(o)
	case !o.recv.handedOver:
		op, reason := o.recv, fmt.Sprintf("%s gave its send up (%v) after %s", r.who(m.src), m.code, o.recv.progress())
		if m.reason != "" {
			reason = fmt.Sprintf("%s failed: %s", r.who(m.src), m.reason)
		}
		op.conclude(proto.Cancelled, fmt.Sprintf("%s had received %s", r.who(r.rank), op.progress()))
		op.finish(proto.Aborted, reason)
	}
}

// conclude tells the sender the outcome.
func (op *recv) conclude(code proto.Code, reason string) {
	if op.rank.gone[op.peer] == "" {
		op.rank.engine.tell(op.node, message{kind: kindOutcome, name: op.offer.name, code: code, reason: reason})
	}
}

func (op *recv) finish(code proto.Code, reason string) {
	r := op.rank
	op.close(r.engine.network.Revoke)
	r.match.recvs.leave(&op.waiting)
	if op.offer != nil {
		r.discard(op.offer)
	}
	delete(r.engine.incoming, op.transfer)
	delete(r.session.recvs, op.id)
	r.session.charge(-op.cost)
	op.traced.End(code)
	if code != proto.OK { // a client that has said Delivered needs no answer
		r.session.client.Done(proto.Done{Op: op.id, Code: code, Text: reason})
	}
}
