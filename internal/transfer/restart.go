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
				op.offered, op.doubtful = false, op.doubtful || !orderly
			}
		}
		if cut {
			r.sever(rank, node)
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

// HasDoubts reports whether a send that is pending was offered before some daemon's crash.
func (r *Rank) HasDoubts() bool {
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
	if r.Cut(rank, "is cut off: the daemon of node "+named+" ended while a message between the two ranks was under way"); !r.away[r.nodes[rank]] {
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
	if !r.has(rank) {
		return
	}
	if r.peer(rank).severed = cause; r.OnCut != nil && r.gone[rank] == "" {
		r.OnCut(rank, cause)
	}
	r.Gone(rank, cause, false)
}

func (r *Rank) tellSevered(rank int) {
	r.engine.tell(r.nodes[rank], message{kind: kindSever, name: name{epoch: r.epoch, src: r.rank, dst: rank}, reason: r.peers[rank].severed})
}

func (r *Rank) peersOn(node string) []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.peers)), func(rank int) bool { return r.nodes[rank] != node })
}
