package rendezvous

import (
	"time"

	"p2pd/internal/proto"
)

// Holder is the client that has claimed a rank. Neither it nor its DataPath may call back into Groups.
type Holder interface {
	// Placed gives the group's epoch, each rank's node, and the name of each rank's site, which may be empty.
	// From now on messages may come from other ranks.
	Placed(epoch uint64, nodes, sites []string) DataPath
	// Unplaced undoes Placed: another rank dropped out before the group had formed. The claim waits again.
	Unplaced()
	// Formed says that every rank is placed, so that messages may be sent. With the epoch, attempt names the group in a [Record].
	Formed(attempt uint64)
	// Refused ends the claim.
	Refused(reason string)
	// CutOff ends the claim too: two nodes of the group have no path between them.
	CutOff(reason string)
	// Gone says that a rank is no more, for the holder's Record. It never comes before Formed.
	// It names the holder's own if that has resumed after the group had given it up.
	Gone(Departure)
}

// DataPath moves the bytes of one rank.
type DataPath struct {
	Messages    Messages
	Collectives Collectives
}

// Messages is a rank's sends and receives.
type Messages interface {
	// Sending reports whether a send to one of a node's ranks is pending.
	Sending(node string) bool
	// Lose says that a node's daemon has gone and is expected back.
	Lose(node string)
	// Rejoin says that a node is back. What is sent from now on reaches it after it has been told the same.
	Rejoin(node string)
	// Gone fails what depends on another rank.
	Gone(rank int, cause string, orderly bool)
}

// Collectives is the collectives of a group on this node. All of the node's ranks share them, so only one rank's is called.
type Collectives interface {
	Position() Position
	// Freeze sets whether collectives wait to be announced.
	Freeze(frozen bool)
	// Complete says that every rank of this node has resumed, or has gone.
	Complete()
	// Lose says that a node's daemon has gone and is expected back.
	Lose(node string)
	// Rejoin tells a node that is back what it needs to hear, given its position.
	Rejoin(node string, position Position)
	// Gone says that a rank is no more. Collectives that it may have finished go on.
	Gone(rank int, cause string)
	// Forsake ends the group's collectives, because a rank whose node was away will not be back.
	Forsake(rank int, cause string)
}

// Position is how far a node has come in a group's collectives.
type Position struct {
	// Settled is the number up to which it needs to hear no more.
	Settled uint64
	// Attempt rises each time that it starts the open ones over.
	Attempt uint64
}

// Departure is a rank that is no more.
type Departure struct {
	Rank int
	// Cause completes a sentence that starts with the rank.
	Cause string
	// Orderly says that it left of its own accord.
	Orderly bool
}

// Rank is a claim that was made on this node, and then its place in the group.
type Rank struct {
	claimant *claimant
	claim    claim
	holder   Holder

	group *group // from Connecting on
	path  DataPath

	// refusal is one that came while it was placed. It holds only if the group does not start.
	refusal refusal
}

// refusal is why a claim must end.
type refusal struct {
	reason  string
	culprit proto.Culprit
	noPath  bool
}

// Claim starts to claim a rank. While the node drains, a claim is taken and never answered.
func (gs *Groups) Claim(now time.Time, c Claim, holder Holder) (*Rank, error) {
	gs.now = now
	r, err := gs.newRank(c, holder)
	if err != nil {
		return nil, err
	}
	if !gs.draining.Load() {
		r.claimant.add(r)
	}
	return r, nil
}

// newRank checks a claim against the others of this node.
func (gs *Groups) newRank(c Claim, holder Holder) (*Rank, error) {
	err := c.validate()
	if err != nil {
		return nil, err
	}
	r := &Rank{claimant: gs.claimantFor(c.Group), claim: publish(gs.config.Node, c), holder: holder}
	r.claim.run, r.claim.site = gs.config.Incarnation, gs.config.Site
	err = r.claimant.conflict(r.claim)
	if err != nil {
		return nil, err
	}
	return r, nil
}

// State returns that of the rank's group on this node, or Ended once the rank has been given up.
func (r *Rank) State() State {
	switch {
	case r.claimant.ranks[r.claim.rank] != r:
		return Ended
	case r.group == nil:
		return Claiming
	}
	return r.group.state
}

// Leave gives the rank up, and may be repeated. Close its data path first, since that is not called again.
// Other ranks are told the cause, which completes a sentence that starts with this rank.
func (r *Rank) Leave(now time.Time, cause string, orderly bool) {
	if r.State() == Ended {
		return
	}
	r.claimant.groups.now = now
	if r.group != nil {
		r.group.leave(r, cause, orderly)
	}
	r.claimant.remove(r)
}

// Missing lists the ranks of which no claim has been heard, while the group has no roster.
// In a large group it may be some seconds behind.
func (r *Rank) Missing() []int {
	if r.group != nil {
		return nil
	}
	var missing []int
	for rank := range r.claim.size {
		if rank != r.claim.rank && !r.claimant.knowsClaim(rank) {
			missing = append(missing, rank)
		}
	}
	return missing
}

// Objector returns the rank and the node on whose account the claim was refused or cut off. They are -1 and "" if there is none.
// The holder may call it when it is told.
func (r *Rank) Objector() (rank int, node string) {
	return r.refusal.culprit.Rank(), r.refusal.culprit.Node
}

func (r *Rank) refuse(why refusal) {
	r.refusal = why
	if r.State() != Claiming {
		return
	}
	r.claimant.remove(r)
	if why.noPath {
		r.holder.CutOff(why.reason)
	} else {
		r.holder.Refused(why.reason)
	}
}
