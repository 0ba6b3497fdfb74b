package rendezvous

// A node that is told of claims lists them, and introduces to each other the nodes that have something to settle. A claim
// that waits must reach the node of rank 0, which proposes the roster. One that conflicts must reach the node of the claim
// that stays, which alone knows whether that is still alive, and alone refuses. So a stale entry does no harm.

import (
	"slices"
	"time"
)

// reportSpacing, times the number of claimants, is how often a registry tells them all which ranks it has.
// That holds it to 200 reports a second, however large the group.
const reportSpacing = 5 * time.Millisecond

// registry holds the claims that this node has been told of under one name, its own included.
type registry struct {
	groups *Groups
	name   string
	nodes  map[string]*registrant
	rivals map[int][]*entry // by rank
	terms  map[terms]int    // how many entries have each

	waiting      rankSet // the ranks for which some entry has not formed
	waitingRanks int
	report       *timer
}

// registrant is a node with claims in a registry.
type registrant struct {
	node    string
	entries map[int]*entry // by rank
	waiting int            // how many have not formed
	// met holds the nodes that it has been introduced to. It forgets them when none of its claims waits, and so does this.
	met map[string]bool
}

type entry struct {
	claim
	refused bool
}

func (gs *Groups) registryFor(name string) *registry {
	r := gs.registries[name]
	if r == nil {
		r = &registry{groups: gs, name: name, nodes: map[string]*registrant{}, rivals: map[int][]*entry{}, terms: map[terms]int{}}
		gs.registries[name] = r
	}
	return r
}

func (r *registry) heardClaims(from string, m message) {
	for _, c := range m.claims {
		r.add(c)
	}
	for _, c := range m.claims {
		r.contest(r.rivals[c.rank])
	}
	r.cutOffLatecomer(from)
	r.introduceRankZero(from, m.claims)

	if m.wantsAnswer {
		r.groups.send(from, message{kind: kindListed, name: r.name, waiting: r.waiting})
	}
	r.changed()
}

// add replaces the node's earlier claim of that rank.
func (r *registry) add(c claim) {
	n := r.nodes[c.node]
	if n == nil {
		n = &registrant{node: c.node, entries: map[int]*entry{}, met: map[string]bool{}}
		r.nodes[c.node] = n
	}
	old := n.entries[c.rank]

	e := &entry{claim: c}
	n.entries[c.rank] = e
	r.rivals[c.rank] = append(r.rivals[c.rank], e)
	r.count(e, +1)
	if old != nil {
		r.unlist(old)
	}
}

func (r *registry) remove(e *entry) {
	r.unlist(e)
	n := r.nodes[e.node]
	delete(n.entries, e.rank)
	if len(n.entries) == 0 {
		delete(r.nodes, e.node)
	}
}

func (r *registry) unlist(e *entry) {
	r.rivals[e.rank] = slices.DeleteFunc(r.rivals[e.rank], func(other *entry) bool { return other == e })
	if len(r.rivals[e.rank]) == 0 {
		delete(r.rivals, e.rank)
	}
	r.count(e, -1)
}

// count follows an entry's coming to its rank's rivals, or its going.
func (r *registry) count(e *entry, change int) {
	r.terms[e.terms] += change
	if r.terms[e.terms] == 0 {
		delete(r.terms, e.terms)
	}
	if e.formed {
		return
	}

	n := r.nodes[e.node]
	n.waiting += change
	if n.waiting == 0 {
		clear(n.met)
	}

	waits := slices.ContainsFunc(r.rivals[e.rank], func(rival *entry) bool { return !rival.formed })
	if waits != r.waiting.has(e.rank) {
		r.waiting.set(e.rank, waits)
		r.waitingRanks += change
	}
}

// find returns the entry of a claim, or nil. r may be nil.
func (r *registry) find(c claim) *entry {
	if r == nil || r.nodes[c.node] == nil {
		return nil
	}
	e := r.nodes[c.node].entries[c.rank]
	if e == nil || e.nonce != c.nonce {
		return nil
	}
	return e
}

// heardWithdrawal takes claims that have been given up, or that cannot accept a proposal.
func (gs *Groups) heardWithdrawal(from string, m message) {
	c := gs.claimants[m.name]
	if c != nil && c.proposal != nil && c.proposal.isUndoneBy(from, m) {
		c.abort()
	}

	r := gs.registries[m.name]
	if r == nil {
		return
	}
	for _, withdrawn := range m.claims {
		e := r.find(withdrawn)
		// A claim that declines because it has formed elsewhere stays listed as that.
		if e != nil && (m.kind == kindWithdraw || !e.formed) {
			r.remove(e)
			r.contest(r.rivals[e.rank])
		}
	}
	r.changed()
}

func (r *registry) forgetNode(node string) {
	n := r.nodes[node]
	if n == nil {
		return
	}
	for _, e := range inOrder(n.entries) {
		r.remove(e)
		r.contest(r.rivals[e.rank])
	}
	r.changed()
}

// membersChanged clears away the claims of daemons that ended without withdrawing them.
func (r *registry) membersChanged(before membership) {
	for _, n := range inOrder(r.nodes) {
		if before.of(n.node) != r.groups.members().of(n.node) {
			// Gossip is only a hint. If the daemon that made the claims has ended, this leads to Down.
			r.groups.send(n.node, message{kind: kindPing})
		}
	}
}

func (r *registry) changed() {
	gs := r.groups
	switch {
	case len(r.nodes) == 0:
		gs.cancel(r.report)
		delete(gs.registries, r.name)
		return
	case r.waitingRanks == 0:
		gs.cancel(r.report)
		return
	case !r.report.pending():
		r.report = gs.after(time.Duration(len(r.nodes))*reportSpacing, r.reportToClaimants)
	}

	c := gs.claimants[r.name]
	if c != nil {
		c.propose()
	}
}

// reportToClaimants does what takes time in proportion to the group, and so cannot follow every claim.
func (r *registry) reportToClaimants() {
	encoded := message{kind: kindListed, name: r.name, waiting: r.waiting}.encode()
	for _, n := range inOrder(r.nodes) {
		if n.waiting > 0 {
			r.groups.network.Send(n.node, encoded)
		}
	}
	if len(r.terms) > 1 {
		r.contest(slices.Concat(inOrder(r.rivals)...))
	}
}

func (r *registry) introduceRankZero(from string, claims []claim) {
	audience := []*registrant{r.nodes[from]}
	if slices.ContainsFunc(claims, func(c claim) bool { return c.rank == 0 && !c.formed }) {
		audience = inOrder(r.nodes)
	}
	for _, leader := range r.rivals[0] {
		for _, n := range audience {
			if !leader.formed && n.waiting > 0 {
				r.introduce(n, leader.node)
			}
		}
	}
}

// introduce has a registrant tell its claims to another node. It reports whether that is news.
func (r *registry) introduce(n *registrant, to string) bool {
	if n.node == to || n.met[to] {
		return false
	}
	n.met[to] = true
	r.groups.send(n.node, message{kind: kindIntroduce, name: r.name, node: to})
	return true
}

// contest sets the entries that wait against the one that has precedence, and against the best of this node's own.
func (r *registry) contest(entries []*entry) {
	if len(entries) < 2 {
		return
	}
	var best, own *entry
	for _, e := range entries {
		if best == nil || e.compare(best.claim) < 0 {
			best = e
		}
		if e.node == r.groups.config.Node && (own == nil || e.compare(own.claim) < 0) {
			own = e
		}
	}

	for _, e := range entries {
		if own != nil && own.excludes(e) {
			r.refuse(e, own)
		} else if best.excludes(e) {
			r.refer(e, best)
		}
	}
}

func (e *entry) excludes(other *entry) bool {
	return !other.formed && !other.refused && e.compare(other.claim) < 0 && e.objection(other.claim) != ""
}

func (r *registry) refuse(loser, own *entry) {
	gs := r.groups
	if gs.claimants[r.name].rankOf(own.claim) == nil {
		return // its withdrawal is on the way, and starts another contest
	}
	loser.refused = true
	gs.send(loser.node, message{
		kind: kindRefuse, name: r.name, claims: []claim{loser.claim},
		reason: own.objection(loser.claim), culprit: own.asObjector(loser.claim),
	})
}

func (r *registry) refer(loser, winner *entry) {
	if r.introduce(r.nodes[loser.node], winner.node) {
		// If the winner's daemon has ended, this leads to Down, and the next in line is found.
		r.groups.send(winner.node, message{kind: kindPing})
	}
}
