package rendezvous

// Two nodes with no path between them can never be in one group, so its ranks are told at once and need not time out:
//
//	no path  a node whose claims wait tells its listeners of a node that the links have found no path to
//	cut off  a listener that has claims of both for one group tells every node whose claims wait for that group
//
// The listener remembers that for a while, since the other ranks have gone by the time that a late one claims.

import (
	"errors"
	"slices"
	"time"

	"p2pd/internal/proto"
	"p2pd/link"
)

// verdictMemory covers ranks that start a little apart. It is short because the name may be used again, on other nodes.
const verdictMemory = time.Minute

// verdict is a listener's memory of a group that was cut off.
type verdict struct {
	terms  terms
	reason string
	// These are a rank on each of the two nodes. Each node is told of the other, and any third node of the unreached one.
	reporter, unreached proto.Culprit
	told                map[int]string // the nonce of each rank that has been told
	expiry              *timer
}

// isNoPath reports whether the links are sure that a node runs, and cannot be reached.
func isNoPath(cause error) bool {
	_, is := errors.AsType[*link.NoPathError](cause)
	return is
}

// reportNoPath leaves the verdict to the listeners, since the node may be only a home, which a group can do without.
func (c *claimant) reportNoPath(node string, cause error) {
	waiting := slices.DeleteFunc(claimsOf(inOrder(c.ranks)), func(made claim) bool { return made.formed })
	if len(waiting) > 0 {
		c.tellListeners(message{kind: kindNoPath, claims: waiting[:1], node: node, reason: cause.Error()})
	}
}

// heardNoPath ends the claims of a group that needs both nodes. r may be nil.
func (r *registry) heardNoPath(m message) {
	reporter := r.find(m.claims[0])
	if reporter == nil || reporter.formed || r.nodes[m.node] == nil {
		return
	}
	isPartner := func(other claim) bool { return other.rank != reporter.rank }
	waiting := r.nodes[m.node].waitingOn(reporter.terms)
	partner := slices.IndexFunc(waiting, isPartner)
	if partner < 0 {
		return
	}

	gs := r.groups
	v := gs.verdicts[r.name]
	if v == nil || v.terms != reporter.terms {
		gs.forgetVerdict(r.name)
		v = &verdict{terms: reporter.terms, reason: m.reason, told: map[int]string{}}
		v.reporter = proto.AtRank(reporter.rank, reporter.node)
		v.unreached = proto.AtRank(waiting[partner].rank, m.node)
		v.expiry = gs.after(verdictMemory, func() { gs.forgetVerdict(r.name) })
		gs.verdicts[r.name] = v
	}
	for _, n := range inOrder(r.nodes) {
		r.cutOff(n, v)
	}
}

func (r *registry) cutOff(n *registrant, v *verdict) {
	claims := n.waitingOn(v.terms)
	for _, c := range claims {
		v.told[c.rank] = c.nonce
	}

	culprit := v.unreached
	if n.node == culprit.Node {
		culprit = v.reporter
	}
	if len(claims) > 0 {
		r.groups.send(n.node, message{kind: kindCutOff, name: r.name, claims: claims, reason: v.reason, culprit: culprit})
	}
}

// cutOffLatecomer follows a node's claims. A rank that was told and claims anew begins another try, which is judged afresh.
func (r *registry) cutOffLatecomer(node string) {
	v, n := r.groups.verdicts[r.name], r.nodes[node]
	if v == nil || n == nil {
		return
	}
	triesAgain := func(c claim) bool { return v.told[c.rank] != "" && v.told[c.rank] != c.nonce }
	if slices.ContainsFunc(n.waitingOn(v.terms), triesAgain) {
		r.groups.forgetVerdict(r.name)
		return
	}
	r.cutOff(n, v)
}

func (gs *Groups) forgetVerdict(name string) {
	v := gs.verdicts[name]
	if v != nil {
		gs.cancel(v.expiry)
		delete(gs.verdicts, name)
	}
}

// reviewVerdicts forgets them all when a daemon starts, since it may relay, or advertise a port.
func (gs *Groups) reviewVerdicts(before membership) {
	hasStarted := func(m Member) bool { return before.of(m.Name).incarnation != m.Incarnation }
	if len(gs.verdicts) > 0 && slices.ContainsFunc(gs.live, hasStarted) {
		for name := range gs.verdicts {
			gs.forgetVerdict(name)
		}
	}
}

// waitingOn returns the node's claims that wait for a group on these terms.
func (n *registrant) waitingOn(t terms) (claims []claim) {
	for _, e := range inOrder(n.entries) {
		if !e.formed && e.terms == t {
			claims = append(claims, e.claim)
		}
	}
	return claims
}

func (c *claimant) heardCutOff(m message) {
	for _, named := range m.claims {
		r := c.rankOf(named)
		if r == nil || r.claim.formed {
			continue
		}
		// A group cannot have started before this node has accepted. The withdrawal makes its leader abort.
		if r.State() == Connecting {
			r.group.dissolve()
		}
		if r.State() != Ended {
			r.refuse(refusal{reason: m.reason, culprit: m.culprit, noPath: true})
		}
	}
}
