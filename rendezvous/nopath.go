package rendezvous

// Two nodes with no path between them can never be in one group, so its ranks are told at once and need not time out:
//
//	no path  a node whose claims wait tells its listeners of a node that the links have found no path to
//	cut off  a listener that has claims of both for one group tells every node whose claims wait for that group

import (
	"errors"
	"slices"

	"p2pd/link"
)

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
	if !slices.ContainsFunc(r.nodes[m.node].waitingOn(reporter.terms), isPartner) {
		return
	}

	for _, n := range inOrder(r.nodes) {
		claims := n.waitingOn(reporter.terms)
		if len(claims) > 0 {
			r.groups.send(n.node, message{kind: kindCutOff, name: r.name, claims: claims, reason: m.reason})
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
			r.refuse(refusal{reason: m.reason, noPath: true})
		}
	}
}
