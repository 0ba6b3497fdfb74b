package transfer

// While a node is away, nothing is offered to it and nothing that it offered is kept. When it is back, each side offers
// again, in order, what it has not seen matched. After an orderly restart that is known never to have been. After a
// crash it is doubtful, and the receiver, whose client remembers the last message that it matched, tells the two apart.
// If it cannot, the two ranks are severed: a later message must never be taken for one that was lost.

import (
	"maps"
	"slices"
	"strconv"

	"github.com/dustin/go-humanize/english"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// Resume is Open for a rank that goes on from where its client was. Every node is away until Rejoin.
func (s *Session) Resume(stream *trace.Stream, nodes []string, onCut OnCut, records []proto.PeerRecord) *Rank {
	r := s.newRank(stream, nodes, onCut)
	for _, node := range nodes {
		r.away[node] = true
	}
	for _, record := range records {
		if r.has(record.Rank) {
			p := r.peer(record.Rank)
			p.matched, p.doubtful = record.Matched, record.Doubtful
		}
	}
	s.engine.ranks.Store(r.rankID, r)
	return r
}

// Freeze stops the rank from matching and offering for good, because its own daemon is about to restart.
func (r *Rank) Freeze() {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	r.frozen = true
}

// Pause says that a node is about to restart. It returns how many receives from there have matched and not ended.
func (r *Rank) Pause(node string) int {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	r.pause(node)
	return r.receiving(node)
}

func (r *Rank) pause(node string) {
	r.away[node] = true
	for _, rank := range r.peersOn(node) {
		r.peers[rank].discardUnmatched()
	}
}

// Receiving returns how many receives from a node have matched and not ended.
func (r *Rank) Receiving(node string) int {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	return r.receiving(node)
}

func (r *Rank) receiving(node string) (count int) {
	for _, rank := range r.peersOn(node) {
		for _, o := range r.peers[rank].offers {
			if o.recv != nil {
				count++
			}
		}
	}
	return count
}

// Sending reports whether a send to one of a node's ranks is pending.
// The news that such a rank has left must not overtake the send's outcome.
func (r *Rank) Sending(node string) bool {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	return slices.ContainsFunc(r.peersOn(node), func(rank int) bool { return len(r.peers[rank].sends) > 0 })
}

// Lose says that a node's daemon has gone and is expected back. orderly means that it had told every outcome.
func (r *Rank) Lose(node string, orderly bool) {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	r.pause(node)
	for _, rank := range r.peersOn(node) {
		if r.peers[rank].interrupt(orderly) {
			r.sever(rank, node)
		}
	}
}

// interrupt takes back the offers that have not been accepted. It reports whether any other message was under way.
func (p *peer) interrupt(orderly bool) (underWay bool) {
	for _, o := range p.offers {
		underWay = underWay || !o.recv.handedOver
	}
	for _, op := range inOrder(p.sends) {
		switch {
		case op.isAccepted():
			underWay = true
		case op.isCancelled():
			op.abandon()
		case op.flow != nil:
			op.flow.Close()
			op.flow = nil
			op.doubtful = op.doubtful || !orderly
		}
	}
	return underWay
}

// Rejoin says that a node is back. What this rank sends from now on reaches it after it has been told the same.
func (r *Rank) Rejoin(node string) {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	delete(r.away, node)
	for _, rank := range r.peersOn(node) {
		p := r.peers[rank]
		if p.severed != "" {
			r.tellSevered(rank)
		}
		for _, op := range inOrder(p.sends) {
			if op.flow == nil && !r.frozen {
				op.offer()
			}
		}
	}
}

// HasDoubts reports whether a send that is pending was offered before some daemon's crash.
func (r *Rank) HasDoubts() bool {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	for _, op := range r.session.sends {
		if op.rank == r && op.doubtful {
			return true
		}
	}
	return false
}

// sever cuts a rank off, because a message was under way when the daemon of one of the nodes ended.
func (r *Rank) sever(rank int, nodes ...string) {
	named := english.WordSeries(quoted(slices.Compact(nodes)), "or")
	r.cut(rank, "is cut off: the daemon of node "+named+" ended while a message between the two ranks was under way")
	if !r.away[r.nodes[rank]] {
		r.tellSevered(rank)
	}
}

func quoted(names []string) []string {
	for i, name := range names {
		names[i] = strconv.Quote(name)
	}
	return names
}

// Cut ends all messages with a rank for good. That is told to the rank whenever its node rejoins, and to OnCut now.
func (r *Rank) Cut(rank int, cause string) {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	if r.has(rank) {
		r.cut(rank, cause)
	}
}

func (r *Rank) cut(rank int, cause string) {
	r.peer(rank).severed = cause
	if r.gone[rank] == "" {
		r.onCut(rank, cause)
		r.session.owner.FlushLater(r.session.client)
	}
	r.markGone(rank, cause, false)
}

func (r *Rank) tellSevered(rank int) {
	owner := r.session.owner
	m := message{kind: kindSever, epoch: r.epoch, src: r.rank, dst: rank, reason: r.peers[rank].severed}
	owner.Send(r.nodes[rank], flow.Messages, flow.Encode(owner, m))
}

func (r *Rank) peersOn(node string) []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.peers)), func(rank int) bool { return r.nodes[rank] != node })
}
