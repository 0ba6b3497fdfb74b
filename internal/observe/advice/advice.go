// Package advice says what an operator can change to make the paths between nodes faster: which port to open on which node,
// and which sites to name. Status, the doctor and the metrics all give its words. It does no I/O.
package advice

import (
	"cmp"
	"fmt"
	"net/netip"

	"p2pd/internal/abridge"
	"p2pd/internal/proto"
	"p2pd/link"
	"p2pd/rendezvous"
)

// maxOpenings and maxNamed keep the advice for a large cluster readable.
const maxOpenings, maxNamed = 4, 4

// Node is a member, with the outer address of its NAT if it is known to have one.
type Node struct {
	rendezvous.Member
	Outside netip.Addr
}

// Peer is another member, and how this node reaches it.
type Peer struct {
	rendezvous.Member
	link.Reach
}

// Node returns the peer without this node's way to it.
func (p Peer) Node() Node { return Node{p.Member, p.Outside} }

// Path returns one of the paths of package proto.
func (p Peer) Path() string {
	if p.NoPath != nil {
		return proto.PathNone
	}
	return cmp.Or(string(p.Kind), proto.PathUnknown)
}

// Expected is what the anchors suggest of a path that has not been tried: a node holds them only if some member cannot dial it.
// It is empty if the path has been tried.
func (p Peer) Expected(self Node) string {
	switch {
	case p.Path() != proto.PathUnknown || p.Outbound != nil:
		return ""
	case len(p.Member.Anchors) == 0:
		return proto.PathDirect
	case len(self.Anchors) == 0:
		return proto.PathReverse
	}
	return proto.PathRelayed
}

// NeedsPort reports whether neither end can dial the other.
func (p Peer) NeedsPort() bool { return p.NoPath != nil || p.Kind == link.Relayed }

// Openings lists the ports that would make paths direct, those first that gain most.
func Openings(self Node, peers []Peer) []proto.Opening {
	openings := []proto.Opening{}
	var detoured, tunnelled, reversed []Peer
	for _, p := range peers {
		switch {
		case p.NeedsPort():
			detoured = append(detoured, p)
		case p.Tunnel.IsValid():
			tunnelled = append(tunnelled, p)
		case p.Kind == link.Reverse:
			reversed = append(reversed, p)
		}
	}

	// One port here serves all the peers that cannot be dialled either.
	if len(detoured) > 0 {
		var names []string
		for _, p := range detoured {
			names = append(names, p.Name)
		}
		openings = append(openings, explained(Open(self), "For a direct path to "+abridge.List(names, maxNamed)))
	}
	for _, p := range detoured {
		openings = append(openings, explained(Open(p.Node()), "Or for one to "+p.Name))
	}
	for _, p := range tunnelled {
		openings = append(openings, explained(Open(p.Node()), "To reach "+p.Name+" without the tunnel, which is usually faster"))
	}
	for _, p := range reversed {
		openings = append(openings, explained(Open(p.Node()), "To dial "+p.Name+" directly, which opens links sooner"))
	}
	return openings[:min(len(openings), maxOpenings)]
}

func explained(o proto.Opening, gain string) proto.Opening {
	o.Text = gain + ", " + o.Text + "."
	return o
}

// Open says how to let others dial a node. Its text is a clause that begins with a verb.
func Open(n Node) proto.Opening {
	if len(n.Addresses) == 0 {
		return proto.Opening{Node: n.Name, Text: fmt.Sprintf("give node %s an address with --advertise", n.Name)}
	}
	// What --advertise names comes first in the list, and the interfaces' addresses last.
	o := proto.Opening{Node: n.Name, Port: n.Addresses[len(n.Addresses)-1].LinkPort}
	forwarded, isAdvertised := n.Forwarded()

	switch {
	case isAdvertised:
		o.Advertise = forwarded.String()
		o.Text = fmt.Sprintf("forward TCP %v, which node %s advertises, to its port %d, or correct its --advertise", forwarded, n.Name, o.Port)
	case n.Outside.IsValid():
		o.Advertise = withAnyPort(n.Outside)
		o.Text = fmt.Sprintf("forward any TCP port of %v to port %d of node %s, and start that with --advertise %s", n.Outside, o.Port, n.Name, o.Advertise)
	default:
		o.Advertise = "HOST:PORT"
		o.Text = fmt.Sprintf("allow TCP port %d in the firewall of node %s or, if it is behind a NAT, forward a port to that one and give it --advertise %s",
			o.Port, n.Name, o.Advertise)
	}
	return o
}

// Forwarded returns the address that the node advertises in front of its NAT, if that can be told from its others.
func (n Node) Forwarded() (netip.AddrPort, bool) {
	for _, a := range n.Addresses {
		listening := n.Addresses[len(n.Addresses)-1]
		if a.IP == n.Outside || a.LinkPort != listening.LinkPort {
			return a.Link(), true
		}
	}
	return netip.AddrPort{}, false
}

func withAnyPort(ip netip.Addr) string {
	if ip.Is6() {
		return fmt.Sprintf("[%v]:PORT", ip)
	}
	return fmt.Sprintf("%v:PORT", ip)
}
