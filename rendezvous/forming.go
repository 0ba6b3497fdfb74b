package rendezvous

// How a group forms, once claims have been exchanged:
//
//	propose   rank 0's node, knowing a claim for every rank, sends the roster to the nodes on it
//	proposed  each places its seats and accepts, or says which claim no longer waits, and the attempt is aborted
//	accepted  when all have, rank 0's node says start
//	started   each tells its clients, who may now send: every rank is ready to be sent to

import (
	"maps"
	"slices"
)

func (g *Groups) propose(grp *group) {
	s := grp.seats[0]
	if s == nil || s.formed || s.proposal != nil || len(grp.waiting) < s.size-1 {
		return
	}
	claims := []claim{s.claim}
	for rank := 1; rank < s.size; rank++ {
		rivals := slices.Collect(maps.Values(grp.waiting[rank]))
		if len(rivals) == 0 {
			return
		}
		claims = append(claims, slices.MinFunc(rivals, claim.compare))
	}
	g.attempts++
	s.proposal, s.unanswered = newRoster(claims, g.attempts), map[string]bool{}
	nodes := s.proposal.distinctNodes()
	for _, node := range nodes {
		s.unanswered[node] = true
	}
	g.tell(grp, note{kind: notePropose, roster: *s.proposal}, nodes...)
}

func (g *Groups) proposed(grp *group, n note) {
	var mine []*Seat
	for rank, node := range n.nodes {
		if node != g.node {
			continue
		}
		s := grp.seats[rank]
		if s == nil || s.nonce != n.nonces[rank] || s.size != len(n.nodes) || s.roster != nil {
			g.tell(grp, note{kind: noteWithdraw, claim: claim{rank: rank, nonce: n.nonces[rank]}}, n.node)
			return
		}
		mine = append(mine, s)
	}
	for _, s := range mine {
		s.place(&n.roster)
	}
	g.tell(grp, note{kind: noteAccept, roster: roster{round: n.round}}, n.node)
}

func (g *Groups) accepted(grp *group, n note) {
	s := grp.seats[0]
	if s == nil || s.unanswered == nil || s.proposal.round != n.round {
		return
	}
	if delete(s.unanswered, n.node); len(s.unanswered) == 0 {
		s.unanswered = nil
		g.tell(grp, note{kind: noteStart, roster: *s.proposal}, s.proposal.distinctNodes()...)
	}
}

func (g *Groups) started(grp *group, n note) {
	for rank, node := range n.nodes {
		if grp.waiting[rank][node].nonce == n.nonces[rank] {
			grp.forget(rank, node)
		}
		if node != g.node {
			continue
		}
		if s := grp.seats[rank]; s != nil && s.roster != nil && s.roster.round == n.round {
			s.formed = true
			s.holder.Formed()
			continue
		}
		// It left after accepting. Its farewell may have reached some nodes before the roster did, and meant nothing to them.
		gone := note{kind: noteGone, roster: roster{round: n.round}, claim: claim{rank: rank}, reason: leftEarly}
		g.tell(grp, gone, n.distinctNodes()...)
	}
}

// abort gives up the proposal that is waiting for answers.
func (s *Seat) abort() {
	s.groups.tell(s.group, note{kind: noteAbort, roster: roster{round: s.proposal.round}}, s.proposal.distinctNodes()...)
	s.proposal, s.unanswered = nil, nil
}
