package rendezvous

import (
	"errors"
	"maps"
	"slices"
)

// Network is how Groups reaches the Groups of other nodes, and its own. It must not call back into Groups.
type Network interface {
	// Nodes lists the nodes that might hold a rank, this one included.
	Nodes() []string
	// Send delivers msg reliably and in order, or else leads to Down.
	Send(node string, msg []byte)
	// Watch sets whether the loss of a node must lead to Down even while nothing is sent to it.
	Watch(node string, on bool)
}

// Holder is told what becomes of its claim. It must not call back into Groups.
type Holder interface {
	// Placed gives the group's epoch and each rank's node. From now on messages may come from other ranks.
	Placed(epoch uint64, nodes []string)
	// Unplaced undoes Placed: another rank dropped out before the group had formed. The claim waits again.
	Unplaced()
	// Formed says that every rank is placed, so that messages may be sent.
	Formed()
	// Refused ends the claim.
	Refused(reason string)
	// Gone says that another rank is no more. The cause completes a sentence that starts with that rank.
	Gone(rank int, cause string, orderly bool)
}

// Groups holds one node's claims. It is not safe for concurrent use.
//
// A claim is announced to every node, and only nodes with a claim in that group take notice. When the node
// of rank 0 knows of all the ranks it proposes a roster, and when all have accepted that, the group has formed.
// A conflicting claim is refused by the node of the one that came first, which knows whether that is still alive.
type Groups struct {
	node     string
	network  Network
	groups   map[string]*group
	watchers map[string]int
	attempts uint64
}

// group is what one node knows under one name.
type group struct {
	name  string
	seats map[int]*Seat
	// waiting holds the claims that have been heard of, by rank and node.
	waiting map[int]map[string]claim
}

// NewGroups returns the claims of the named node, of which there are none yet.
func NewGroups(node string, network Network) *Groups {
	return &Groups{node: node, network: network, groups: map[string]*group{}, watchers: map[string]int{}}
}

// ErrConflict marks the error of a claim that conflicts with another on this node.
var ErrConflict = errors.New("refused")

type conflictError string

func (e conflictError) Error() string { return string(e) }
func (e conflictError) Unwrap() error { return ErrConflict }

// Claim starts to claim a rank.
func (g *Groups) Claim(c Claim, holder Holder) (*Seat, error) {
	s, err := g.seat(c, holder)
	if err == nil {
		s.announce(g.network.Nodes()...)
	}
	return s, err
}

func (g *Groups) seat(c Claim, holder Holder) (*Seat, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	grp := g.groups[c.Group]
	if grp == nil {
		grp = &group{name: c.Group, seats: map[int]*Seat{}, waiting: map[int]map[string]claim{}}
		g.groups[c.Group] = grp
	}
	s := &Seat{groups: g, group: grp, claim: publish(g.node, c), holder: holder}
	for _, other := range grp.sortedSeats() {
		if objection := other.objection(s.claim); objection != "" {
			return nil, conflictError(objection)
		}
	}
	grp.seats[c.Rank] = s
	return s, nil
}

// Watches reports whether the node holds a rank of a group that has a rank here.
func (g *Groups) Watches(node string) bool { return g.watchers[node] > 0 }

// Up says that a node has joined the cluster, or has restarted.
func (g *Groups) Up(node string) {
	for _, grp := range g.sortedGroups() {
		for _, s := range grp.sortedSeats() {
			if s.roster == nil {
				s.announce(node)
			}
		}
	}
}

// Down says that messages to and from a node may have been lost. Its ranks are gone for good, unless a seat awaits it.
func (g *Groups) Down(node string, cause error) {
	for _, grp := range g.sortedGroups() {
		for rank := range grp.waiting {
			grp.forget(rank, node)
		}
		for _, s := range grp.sortedSeats() {
			s.lose(node, cause)
		}
	}
	if slices.Contains(g.network.Nodes(), node) {
		g.Up(node)
	}
}

// Message takes what another Groups sent.
func (g *Groups) Message(from string, msg []byte) error {
	n, err := parseNote(from, msg)
	if err != nil {
		return err
	}
	grp := g.groups[n.group]
	if grp == nil {
		grp = &group{name: n.group}
	}
	switch n.kind {
	case noteClaim, noteAnswer:
		g.claimed(grp, n)
	case noteRefuse:
		if s := grp.seats[n.rank]; s != nil && s.nonce == n.nonce {
			s.refuse(n.reason)
		}
	case noteWithdraw:
		g.withdrawn(grp, n)
	case notePropose:
		g.proposed(grp, n)
	case noteAccept:
		g.accepted(grp, n)
	case noteStart:
		g.started(grp, n)
	case noteAbort, noteGone:
		for _, s := range grp.sortedSeats() {
			s.hear(n)
		}
	}
	return nil
}

func (g *Groups) claimed(grp *group, n note) {
	fits := len(grp.seats) > 0
	for _, s := range grp.sortedSeats() {
		objection := s.objection(n.claim)
		switch {
		case s.claim == n.claim:
		case objection != "" && (s.roster != nil || s.compare(n.claim) < 0):
			g.tell(grp, note{kind: noteRefuse, claim: n.claim, reason: objection}, n.node)
			return
		default:
			if objection != "" {
				fits, s.hidRival = false, true
			}
			if s.roster == nil && n.kind == noteClaim && n.node != g.node {
				g.tell(grp, note{kind: noteAnswer, claim: s.claim}, n.node)
			}
		}
	}
	if fits {
		if grp.waiting[n.rank] == nil {
			grp.waiting[n.rank] = map[string]claim{}
		}
		grp.waiting[n.rank][n.node] = n.claim
		g.propose(grp)
	}
}

func (g *Groups) withdrawn(grp *group, n note) {
	if grp.waiting[n.rank][n.node].nonce == n.nonce {
		grp.forget(n.rank, n.node)
	}
	if s := grp.seats[0]; s != nil && s.unanswered != nil && n.rank >= 0 && n.rank < s.size && s.proposal.nonces[n.rank] == n.nonce {
		s.abort()
		g.propose(grp)
	}
}

func (grp *group) forget(rank int, node string) {
	if delete(grp.waiting[rank], node); len(grp.waiting[rank]) == 0 {
		delete(grp.waiting, rank)
	}
}

func (g *Groups) tell(grp *group, n note, nodes ...string) {
	n.group = grp.name
	encoded := n.encode()
	for _, node := range nodes {
		g.network.Send(node, encoded)
	}
}

func (g *Groups) watch(node string, change int) {
	before := g.watchers[node]
	if g.watchers[node] += change; g.watchers[node] == 0 {
		delete(g.watchers, node)
	}
	if node != g.node && (before == 0) != (g.watchers[node] == 0) {
		g.network.Watch(node, before == 0)
	}
}

func (g *Groups) sortedGroups() []*group {
	var sorted []*group
	for _, name := range slices.Sorted(maps.Keys(g.groups)) {
		sorted = append(sorted, g.groups[name])
	}
	return sorted
}

func (grp *group) sortedSeats() []*Seat {
	return slices.SortedFunc(maps.Values(grp.seats), func(a, b *Seat) int { return a.rank - b.rank })
}
