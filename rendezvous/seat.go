package rendezvous

import (
	"fmt"
	"maps"
	"slices"
)

const leftEarly = "left while the group was forming"

// Seat is a claim made on this node.
type Seat struct {
	groups *Groups
	group  *group
	claim
	holder Holder

	roster  *roster // once placed
	gone    []bool  // by rank
	formed  bool
	awaited map[string]bool // nodes

	hidRival bool   // an earlier claim was not recorded, because it conflicts with this one
	refusal  string // one that came while it was placed, and holds if the group does not form

	// Rank 0 alone uses these. unanswered is nil once the proposal has been accepted.
	proposal   *roster
	unanswered map[string]bool
}

// Leave gives the rank up. Other ranks are told the cause, which completes a sentence that starts with this rank.
func (s *Seat) Leave(cause string, orderly bool) {
	g, grp := s.groups, s.group
	if grp.seats[s.rank] != s {
		return
	}
	if s.unanswered != nil {
		s.abort()
	}
	if !s.formed {
		listeners := map[string]bool{g.node: true}
		for _, claims := range grp.waiting {
			for node := range claims {
				listeners[node] = true
			}
		}
		g.tell(grp, note{kind: noteWithdraw, claim: s.claim}, slices.Sorted(maps.Keys(listeners))...)
	}
	s.vacate(cause, orderly)
	if delete(grp.seats, s.rank); len(grp.seats) == 0 {
		delete(g.groups, grp.name)
	}
	if s.hidRival {
		for _, other := range grp.sortedSeats() {
			if other.roster == nil {
				other.announce(g.network.Nodes()...) // the rival answers again
			}
		}
	}
}

// Missing lists the ranks of which no claim has been heard, while the group has not formed.
func (s *Seat) Missing() []int {
	var missing []int
	for rank := range s.size {
		if s.roster == nil && rank != s.rank && len(s.group.waiting[rank]) == 0 {
			missing = append(missing, rank)
		}
	}
	return missing
}

func (s *Seat) announce(nodes ...string) {
	s.groups.tell(s.group, note{kind: noteClaim, claim: s.claim}, nodes...)
}

func (s *Seat) place(r *roster) {
	s.roster, s.gone = r, make([]bool, s.size)
	for _, node := range r.nodes {
		s.groups.watch(node, +1)
	}
	s.holder.Placed(r.epoch, r.nodes)
}

// vacate takes the seat off its roster, if it is on one, and tells the other nodes there unless cause is empty.
func (s *Seat) vacate(cause string, orderly bool) {
	if s.roster == nil {
		return
	}
	listeners := map[string]bool{}
	for rank, node := range s.roster.nodes {
		if !s.gone[rank] {
			listeners[node] = true
			s.groups.watch(node, -1)
		}
	}
	if cause != "" {
		farewell := note{kind: noteGone, roster: roster{round: s.roster.round}, claim: s.claim, reason: cause, orderly: orderly}
		s.groups.tell(s.group, farewell, slices.Sorted(maps.Keys(listeners))...)
	}
	s.roster, s.gone = nil, nil
}

func (s *Seat) refuse(reason string) {
	if s.refusal = reason; s.roster == nil {
		s.Leave("", true)
		s.holder.Refused(reason)
	}
}

// retry returns a placed seat to waiting.
func (s *Seat) retry(cause string) {
	s.vacate(cause, false)
	s.holder.Unplaced()
	if s.refusal != "" {
		s.refuse(s.refusal)
		return
	}
	s.announce(s.groups.network.Nodes()...)
}

// hear takes an abort or a farewell.
func (s *Seat) hear(n note) {
	switch {
	case s.roster == nil || s.roster.round != n.round:
	case n.kind == noteAbort && !s.formed:
		s.retry("")
	case n.kind == noteGone && n.rank >= 0 && n.rank < s.size && s.roster.nodes[n.rank] == n.node:
		s.markGone(n.rank, n.reason, n.orderly)
	}
}

func (s *Seat) markGone(rank int, cause string, orderly bool) {
	if !s.gone[rank] {
		s.gone[rank] = true
		s.groups.watch(s.roster.nodes[rank], -1)
		s.holder.Gone(rank, cause, orderly)
	}
}

// lose takes the loss of a node.
func (s *Seat) lose(node string, cause error) {
	if s.unanswered != nil && slices.Contains(s.proposal.nodes, node) {
		s.abort()
	}
	if s.roster == nil || s.formed && s.awaited[node] {
		return
	}
	if !s.formed && s.roster.nodes[0] == node {
		s.retry(leftEarly)
		return
	}
	for rank, holder := range s.roster.nodes {
		if holder == node {
			s.markGone(rank, fmt.Sprintf("was lost with its node: %v", cause), false)
		}
	}
}
