package transfer

// While a node is away, nothing is offered to it and nothing that it offered is kept. When it is back, each side offers
// again, in order, what it has not seen matched. After an orderly restart that is known never to have been. After a
// crash it is doubtful, and the receiver, whose client remembers the last message that it matched, tells the two apart.
// If it cannot, the two ranks are severed: a later message must never be taken for one that was lost.

import (
	"fmt"
	"maps"
	"slices"
	"strconv"

	"p2pd/internal/proto"
)

// Resume makes a rank that has just been opened go on from where its client was. Every node is away until Rejoin.
func (r *Rank) Resume(records []proto.PeerRecord) {
	for _, node := range r.nodes {
		r.away[node] = true
	}
	for _, record := range records {
		if r.has(record.Rank) {
			p := r.peer(record.Rank)
			p.matched, p.doubtful = record.Matched, record.Doubtful
		}
	}
}

// Freeze stops the rank from matching and offering for good, because its own daemon is about to restart.
func (r *Rank) Freeze() { r.frozen = true }

// Pause says that a node is about to restart. It returns how many receives from there have matched and not ended.
func (r *Rank) Pause(node string) int {
	r.away[node] = true
	for _, rank := range r.peersOn(node) {
		for _, o := range r.peers[rank].offers {
			if o.recv == nil {
				r.discard(o)
			}
		}
	}
	return r.Receiving(node)
}

// Receiving returns how many receives from a node have matched and not ended.
func (r *Rank) Receiving(node string) (count int) {
	for _, rank := range r.peersOn(node) {
		for _, o := range r.peers[rank].offers {
			if o.recv != nil {
				count++
			}
		}
	}
	return count
}

// Lose says that a node's daemon has gone and is expected back. orderly means that it had told every outcome.
func (r *Rank) Lose(node string, orderly bool) {
	r.Pause(node)
	for _, rank := range r.peersOn(node) {
		p, cut := r.peers[rank], false
		for _, o := range p.offers {
			cut = cut || !o.recv.handedOver
		}
		for _, op := range inOrder(p.sends) {
			switch {
			case op.transfer != 0:
				cut = true
			case op.giveUp != proto.OK:
				r.session.Abandon(op.id)
			case op.offered:
				op.offered, op.doubtful = false, !orderly
			}
		}
		if cut {
			r.sever(rank, strconv.Quote(node))
		}
	}
}

// Rejoin says that a node is back. What this rank sends from now on reaches it after it has been told the same.
func (r *Rank) Rejoin(node string) {
	delete(r.away, node)
	for _, rank := range r.peersOn(node) {
		if p := r.peers[rank]; p.severed != "" {
			r.tellSevered(rank)
		}
		for _, op := range inOrder(r.peers[rank].sends) {
			if !op.offered && !r.frozen {
				op.offer()
			}
		}
	}
}

// sever ends all traffic with a rank, because a message was under way when the daemon of the given node ended.
func (r *Rank) sever(rank int, quoted string) {
	p := r.peer(rank)
	p.severed = fmt.Sprintf("is cut off: the daemon of node %s ended while a message between the two ranks was under way", quoted)
	if r.Gone(rank, p.severed, false); !r.away[r.nodes[rank]] {
		r.tellSevered(rank)
	}
}

func (r *Rank) tellSevered(rank int) {
	r.engine.tell(r.nodes[rank], message{kind: kindSever, name: name{epoch: r.epoch, src: r.rank, dst: rank}, reason: r.peers[rank].severed})
}

func (r *Rank) peersOn(node string) []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.peers)), func(rank int) bool { return r.nodes[rank] != node })
}
