package transfer

// How a message leaves:
//
//	Send      it is offered to the receiver's engine, with its bytes if they are few
//	credited  the receiver has memory for some chunks
//	begin     each gets a slot; the client is asked to fill it, unless the daemon can read the tensor itself
//	filled    the chunk goes to the links
//	crossed   it has landed, and its slot is free
//	decided   the receiving client has every byte, or never will

import (
	"bytes"
	"cmp"
	"fmt"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/stripe"
	"p2pd/internal/trace"
)

type send struct {
	operation
	flow
	name name
	meta []byte
	// offered is false while its node is away. doubtful says that it was offered before a crash.
	inline, offered, doubtful bool
	told                      int64      // the window that the receiver was last told of
	giveUp                    proto.Code // why the client cancelled, if it did
	ownCause                  string
}

// Send posts a send.
func (r *Rank) Send(f proto.Send) error {
	s, e := r.session, r.engine
	inline := f.Place.Where == proto.Inline
	if f.Size < 0 || len(f.Meta) > proto.MaxMeta || inline && (f.Size != int64(len(f.Data)) || f.Size > proto.MaxInline) || !inline && f.Size == 0 {
		return fmt.Errorf("a send of %d bytes, %d of them inline, with %d of description is malformed", f.Size, len(f.Data), len(f.Meta))
	}
	s.out.staging = s.regions.Staging(proto.UseSendStaging)
	var b region.Buffer
	var err error
	if inline {
		b.Memory = bytes.Clone(f.Data) // in case the receiver has no room to keep it, and asks again
	} else if b, err = s.regions.Locate(f.Place, f.Size, s.out.staging); err != nil {
		return err
	}
	if p := r.peers[f.Dst]; p != nil && p.sends[f.Seq] != nil {
		return fmt.Errorf("message %d to rank %d is under way already", f.Seq, f.Dst)
	}
	op := &send{name: name{r.epoch, r.rank, f.Dst, f.Seq}, meta: bytes.Clone(f.Meta), inline: inline}
	op.operation = operation{id: f.Op, rank: r, peer: f.Dst, tag: f.Tag, cost: entryCost + len(f.Meta)}
	op.traced.Operation, op.traced.Seq, op.traced.Bytes = trace.Send, f.Seq, f.Size
	if inline {
		op.cost += len(f.Data)
	}
	if ok, err := s.admit(&op.operation, len(f.Meta)); !ok {
		return err
	}
	p := r.peer(f.Dst)
	s.sends[f.Op], p.sends[f.Seq] = op, op
	op.open(op, &p.out, b)
	op.node, op.doubtful, op.plan = r.nodes[f.Dst], f.Seq <= p.doubtful, chunk.Split(f.Size, 1, e.limits)
	if !r.frozen && !r.away[op.node] {
		op.offer()
	}
	return nil
}

func (op *send) offer() {
	e := op.rank.engine
	m := message{kind: kindOffer, name: op.name, tag: op.tag, meta: op.meta, doubtful: op.doubtful}
	if !op.inline {
		op.plan = chunk.Split(op.plan.Size, e.network.Width(op.node), e.limits)
		op.told = op.appetite()
	} else if m.inline = op.plan.Size == 0 || e.network.Backlog(op.node) < busyBacklog; m.inline {
		m.data = op.Memory
		op.traced.Start()
	}
	m.plan, m.window, op.offered = op.plan, op.told, true
	e.tell(op.node, m)
}

func (op *send) appetite() int64 {
	return op.rank.engine.network.Appetite(op.node, op.plan.Size/op.plan.Count)
}

func (r *Rank) credited(m message) error {
	op := r.peer(m.dst).sends[m.seq]
	if op == nil || op.closed {
		return nil
	}
	if m.transfer == 0 || m.chunks <= 0 || m.chunks > op.plan.Count || op.transfer != 0 && op.transfer != m.transfer {
		return fmt.Errorf("credit for %d chunks of %d is malformed", m.chunks, op.plan.Count)
	}
	if op.transfer == 0 {
		op.transfer = m.transfer
		op.traced.Meet(op.peer)
		r.engine.outgoing[remoteTransfer{op.node, m.transfer}] = &op.flow
		op.pipe.setWindow(op.told)
	}
	op.allow(m.chunks)
	return nil
}

func (op *send) begin(offset int64, s slot) {
	op.slots[offset] = s
	if op.Staged {
		op.rank.session.client.Copy(proto.Copy{Op: op.id, Offset: offset, Length: int64(len(s.memory)), Slot: s.at})
	} else {
		op.filled(offset)
	}
}

func (op *send) begunAll() {}

func (op *send) filled(offset int64) {
	s, begun := op.slots[offset]
	if !begun || s.lent {
		return
	}
	s.lent = true
	op.slots[offset] = s
	c := stripe.Chunk{Key: op.key(offset), Data: s.memory, Share: op.name.epoch, Behind: op.plan.Size - offset - int64(len(s.memory))}
	if op.Staged {
		c.Backing = stripe.Backing{File: op.pipe.side.staging.File, Offset: s.at}
	}
	op.traced.Start()
	op.rank.engine.network.Put(op.node, c)
}

// Sent says that the links are done with a chunk that was put.
func (e *Engine) Sent(node string, key stripe.Key) {
	if f := e.outgoing[remoteTransfer{node, key.Flow}]; f != nil && f.slots[key.Index].lent {
		f.owner.crossed(key.Index)
	}
}

func (op *send) crossed(offset int64) {
	op.moved += int64(len(op.slots[offset].memory))
	op.free(offset)
	window := op.appetite()
	op.pipe.setWindow(window)
	if op.allowed < op.plan.Count && window > max(minWindow, op.told+op.told/4) {
		op.told = window
		op.rank.engine.tell(op.node, message{kind: kindWant, name: op.name, window: window})
	}
	op.pipe.side.pump()
}

func (r *Rank) decided(m message) {
	op := r.peer(m.dst).sends[m.seq]
	switch {
	case op == nil:
	case m.code == proto.OK:
		op.finish(proto.OK, "")
	case op.ownCause != "":
		op.finish(op.giveUp, op.ownCause)
	case op.giveUp != proto.OK && m.code == proto.Cancelled:
		op.finish(op.giveUp, m.reason)
	default:
		op.finish(m.code, m.reason)
	}
}

// cancel lets go of the memory at once. Whether the message counts as delivered is for the receiver to say.
func (op *send) cancel(code proto.Code, reason string) bool {
	if op.giveUp != proto.OK {
		return false
	}
	op.giveUp, op.ownCause = code, reason
	switch {
	case !op.offered && op.doubtful:
		op.rank.session.Abandon(op.id)
		return false
	case !op.offered:
		op.finish(code, cmp.Or(reason, op.describe()))
		return false
	}
	op.close(op.rank.engine.network.Recall)
	op.rank.engine.tell(op.node, message{kind: kindWithdraw, name: op.name, code: code, reason: reason})
	return true
}

// Abandon ends a cancelled send whose receiver has not answered.
func (s *Session) Abandon(id uint64) {
	if op := s.sends[id]; op != nil {
		reason := op.rank.who(op.peer) + " does not answer, so whether it has the message is not known"
		op.finish(op.giveUp, reason+op.rank.reach(op.peer))
	}
}

func (op *send) finish(code proto.Code, reason string) {
	r := op.rank
	op.close(r.engine.network.Recall)
	delete(r.engine.outgoing, remoteTransfer{op.node, op.transfer})
	delete(r.peer(op.peer).sends, op.name.seq)
	delete(r.session.sends, op.id)
	r.session.charge(-op.cost)
	op.traced.End(code)
	r.session.client.Done(proto.Done{Op: op.id, Code: code, Text: reason})
}
