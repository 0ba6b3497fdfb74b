package doctor

// A node that cannot be dialled is no fault while its peers have another way to it. These checks say which way that is,
// and which port would make it direct.

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"p2pd/internal/abridge"
	"p2pd/internal/observe/advice"
	"p2pd/internal/probe"
	"p2pd/internal/proto"
	"p2pd/link"
	"p2pd/rendezvous"
)

// judgeWayBack is for a peer that this node can dial.
func judgeWayBack(v *visit) {
	switch {
	case v.peer.Kind == "":
	case v.peer.Inbound != nil:
		v.findings.ok("path", fmt.Sprintf("direct; %v, so this node dials for both", v.peer.Inbound))
	default:
		v.findings.ok("path", "direct")
	}
}

// judgeDetour is for a peer that runs, and that no probe has reached at the addresses that it advertises.
func (e *exam) judgeDetour(v *visit) {
	p := v.peer
	open := advice.Open(p.Node()).Text
	either := fmt.Sprintf("%s. Or open a port on this node: see \"inbound\" above.", open)
	switch {
	case p.NoPath != nil:
		v.findings.fail("path", describeNoPath(p.NoPath), "Let a member that both can dial run without --relay=false, or "+either)
		return
	case p.Kind == link.Relayed:
		v.findings.warn("path", because("relayed by "+strings.Join(p.Relays, ", "), p.Outbound, p.Inbound), "It works. For a direct path, "+either)
	case p.Kind == link.Reverse:
		v.findings.tip("path", because("dialled in reverse", p.Outbound), "To dial it directly, which opens links sooner, "+open+".")
	case p.Tunnel.IsValid():
		v.findings.tip("path", fmt.Sprintf("through the tunnel at %v", p.Tunnel), "To do without it, which is usually faster, "+open+".")
	default:
		v.findings.ok("path", "direct, at the address by which it was joined")
	}

	// The kernel's settings matter on a long path, although no probe could time this one.
	if self := e.self(); self.Vicinity.Key() != p.Vicinity.Key() && len(p.Addresses) > 0 {
		v.paths = append(v.paths, probe.Path{Remote: p.Addresses[0].Link(), RTT: max(self.Vicinity.Distance, p.Vicinity.Distance)})
	}
}

// judgeSilentHidden is for a peer that nobody expects to dial, so that a route or a firewall is not to blame.
func judgeSilentHidden(v *visit) {
	anchors := strings.Join(v.peer.Member.Anchors, ", ")
	v.findings.fail("path", "it cannot be dialled, and does not dial back when it is asked to through "+anchors,
		"If this node reaches "+anchors+", check that the daemon of node "+v.peer.Name+" runs, and run `p2pd doctor` there.")
}

func because(path string, failures ...*link.DialError) string {
	var causes []string
	for _, failure := range failures {
		if failure != nil {
			causes = append(causes, failure.Error())
		}
	}
	if len(causes) == 0 {
		return path
	}
	return path + ": " + strings.Join(causes, ", and ")
}

func describeNoPath(noPath *link.NoPathError) string {
	text := because("there is no path", noPath.Outbound, noPath.Inbound) + "; no member relays between them"
	if noPath.Relay != nil {
		text += fmt.Sprintf(" (%v)", noPath.Relay)
	}
	return text
}

// self makes a member of the settings if no daemon runs.
func (e *exam) self() rendezvous.Member {
	i := slices.IndexFunc(e.Live, func(m rendezvous.Member) bool { return m.Name == e.Name })
	if i < 0 {
		return rendezvous.Member{Name: e.Name, Addresses: []rendezvous.Address{{IP: netip.IPv4Unspecified(), LinkPort: e.LinkPort}}}
	}
	return e.Live[i]
}

// inbound is what the peers have found on their way to this node.
type inbound struct {
	outside        netip.Addr
	dialled, tried []string // the peers that got through, and those that did not
	failure        *link.DialError
	detoured       bool // some peer is relayed for want of a port, or has no path
}

func (e *exam) gatherInbound(visits []visit) inbound {
	in := inbound{outside: e.Outside}
	for _, v := range visits {
		for _, p := range v.paths {
			if p.Outside.IsValid() {
				in.outside = p.Outside
			}
		}
		switch {
		case !v.finished || v.peer.Path() == proto.PathUnknown:
		case v.peer.Inbound != nil:
			in.tried = append(in.tried, v.peer.Name)
			in.failure = v.peer.Inbound
			in.detoured = in.detoured || v.peer.NeedsPort()
		case v.peer.DialsIn:
			in.dialled = append(in.dialled, v.peer.Name)
		}
	}
	slices.Sort(in.dialled)
	slices.Sort(in.tried)
	return in
}

// checkNAT says whether this host is behind a NAT, and whether its peers can dial it.
func (e *exam) checkNAT(f *findings, visits []visit) {
	in := e.gatherInbound(visits)
	self := advice.Node{Member: e.self(), Outside: in.outside}
	open := advice.Open(self).Text
	if in.outside.IsValid() {
		f.ok("nat", fmt.Sprintf("this host is behind a NAT: peers see it at %v", in.outside))
	}

	_, advertises := self.Forwarded()
	refusal := fmt.Sprintf("%s cannot dial this node", abridge.List(in.tried, maxNamesShown))
	switch {
	case len(in.tried) == 0 && len(in.dialled) > 0:
		f.ok("inbound", abridge.List(in.dialled, maxNamesShown)+" can dial this node")
	case len(in.tried) == 0:
	case advertises && len(in.dialled) == 0:
		f.warn("inbound", fmt.Sprintf("%s at %v (%s), so --advertise has no effect", refusal, in.failure.Address, in.failure.Cause), "For peers to dial it, "+open+".")
	case in.detoured:
		f.warn("inbound", refusal+", and some cannot be dialled either", "For direct paths, "+open+".")
	default:
		f.tip("inbound", refusal+", so it dials out for both directions, at full speed", "For others that cannot be dialled to reach it with no relay, "+open+".")
	}
}
