package transfer

// A receive completes before its send does. If either daemon ends in between, the sender needs the receiver's ledger.
// So a rank that leaves first asks each rank that it has had messages from whether its client has their outcomes.

import (
	"maps"
	"slices"

	"p2pd/internal/flow"
)

// lingering is a rank's wait for those answers.
type lingering struct {
	unsettled map[int]bool // the ranks that have yet to say so; nil until it lingers
	released  func()
}

// Linger reports whether another rank may yet need an outcome from this one. If so, released is called when that has
// ended, as the methods of a [Client] are. It may be repeated.
func (r *Rank) Linger(released func()) bool {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	if r.unsettled == nil {
		r.unsettled = map[int]bool{}
		for _, rank := range slices.Sorted(maps.Keys(r.peers)) {
			r.ask(rank)
		}
	}
	if len(r.unsettled) == 0 {
		return false
	}
	r.released = released
	return true
}

func (r *Rank) ask(rank int) {
	hasReceived := r.peers[rank].ledger.Runs() > 0
	if !hasReceived || r.gone[rank] != nil {
		return
	}
	r.unsettled[rank] = true

	// A node that is away is asked once it has offered its messages again, so that the question follows their outcomes.
	if !r.away[r.nodes[rank]] && !r.peers[rank].awaitsOffers {
		r.tell(rank, kindLeaving, 0)
	}
}

func (r *Rank) askAgain(rank int) {
	if r.unsettled[rank] {
		r.ask(rank)
	}
}

func (r *Rank) heardLeaving(rank int) {
	client := r.session.client
	if client.Written() >= client.Queued() {
		r.tell(rank, kindSettled, 0)
	} else {
		r.tell(rank, kindUnsettled, 0)
	}
}

// answerForAbsent spares a rank that is leaving the wait for the news of one that has left.
func (e *Engine) answerForAbsent(m message, node string) {
	if m.kind != kindLeaving {
		return
	}
	owner := e.flows.NewOwner()
	owner.Lock()
	defer owner.Unlock()
	answer := message{kind: kindSettled, epoch: m.epoch, src: m.dst, dst: m.src}
	owner.Send(node, flow.Messages, flow.Encode(owner, answer))
}

func (r *Rank) heardSettled(m message) {
	if m.kind == kindUnsettled {
		r.askAgain(m.src)
	} else {
		r.settle(m.src)
	}
}

func (r *Rank) settle(rank int) {
	delete(r.unsettled, rank)
	if len(r.unsettled) == 0 {
		r.release()
	}
}

func (r *Rank) release() {
	if r.released != nil {
		r.released()
		r.released = nil
	}
}
