package transfer

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"p2pd/internal/proto"
)

// maxDescribed keeps a status short when thousands of operations are in flight.
const maxDescribed = 8

// Waiting says what the rank's oldest operations are waiting for.
func (r *Rank) Waiting(now time.Duration) (lines []string) {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	type entry struct {
		*operation
		verb     string
		describe func() string
	}
	var entries []entry
	for _, op := range r.session.sends {
		entries = append(entries, entry{&op.operation, "send to", op.describe})
	}
	for _, op := range r.session.recvs {
		entries = append(entries, entry{&op.operation, "receive from", op.describe})
	}
	entries = slices.DeleteFunc(entries, func(e entry) bool { return e.rank != r })
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Compare(a.order, b.order) })
	for _, e := range entries[:min(len(entries), maxDescribed)] {
		peer := "any rank"
		if e.peer != proto.AnySource {
			peer = fmt.Sprint("rank ", e.peer)
		}
		age := (now - e.traced.Submitted).Round(100 * time.Millisecond)
		lines = append(lines, fmt.Sprintf("%s %s, tag %d, for %v: %s", e.verb, peer, e.tag, age, e.describe()))
	}
	return lines
}

func (op *recv) progress() string {
	if op.offer == nil {
		return "a restart"
	}
	return fmt.Sprintf("%d of %d bytes", op.offer.flow.Arrived(), op.offer.size)
}

func (op *send) describe() string {
	r := op.rank
	state := r.who(op.peer) + " has not received it"
	switch {
	case op.isAccepted():
		state = fmt.Sprintf("%d of %d bytes have crossed", op.flow.Crossed(), op.size)
	case len(r.match.recvs) == 0 && r.unreceived(op.peer) != nil && r.reach(op.peer) == "":
		state += ", and is itself waiting to send to this rank: two sends face each other, so one side must receive first"
	}
	return state + r.reach(op.peer)
}

func (op *recv) describe() string {
	r := op.rank
	switch {
	case op.offer != nil && op.offer.flow.Starved():
		return op.progress() + " have arrived; this process's receive buffers are all taken by other receives, whose senders have stalled"
	case op.offer != nil:
		return op.progress() + " have arrived from " + r.who(op.peer) + r.reach(op.peer)
	case op.seq != 0:
		return r.who(op.peer) + " has yet to send its message again, after a daemon's restart" + r.reach(op.peer)
	case op.peer == proto.AnySource:
		return "no rank has sent a message with this tag"
	}
	state := r.who(op.peer) + " has sent no message with this tag"
	if o := r.unreceived(op.peer); o != nil {
		state += fmt.Sprintf(", but is waiting to send one with tag %d", o.tag)
	}
	return state + r.reach(op.peer)
}

// unreceived returns an unmatched offer from a rank: the oldest, unless there are too many to look through.
func (r *Rank) unreceived(src int) (oldest *offer) {
	const mostLookedAt = 64
	seen := 0
	for _, o := range r.peer(src).offers {
		if o.recv == nil && (oldest == nil || o.seq < oldest.seq) {
			oldest = o
		}
		seen++
		if seen == mostLookedAt {
			break
		}
	}
	return oldest
}

// reach adds what is wrong with the way to a rank, if anything is.
func (r *Rank) reach(rank int) string {
	if err := r.session.engine.path.Unreachable(r.nodes[rank]); err != nil {
		return "; its node is " + err.Error()
	}
	return ""
}
