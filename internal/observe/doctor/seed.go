package doctor

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"p2pd/internal/hostport"
	"p2pd/internal/observe/advice"
	"p2pd/internal/probe"
	"p2pd/internal/proto"
	"p2pd/rendezvous"
)

// resolveTimeout is what joining allows.
const resolveTimeout = 5 * time.Second

func (e *exam) visitSeed(ctx context.Context, v *visit, seed string) {
	addresses := resolve(ctx, v, seed)
	if len(addresses) == 0 {
		return
	}
	others := slices.DeleteFunc(slices.Clone(addresses), func(at netip.AddrPort) bool { return e.isOwn(at, e.GossipPort) || e.isOwn(at, e.LinkPort) })
	gossip, err := e.probeGossip(ctx, addresses)
	if err != nil {
		v.cannotProbe(err)
		return
	}
	best := bestGossip(gossip)
	// A name may stand for several nodes, and one with another key is a fault even if the rest can be joined.
	if i := slices.IndexFunc(gossip, func(g gossiped) bool { return g.TCP.Outcome == probe.WrongKey }); i >= 0 {
		best = gossip[i]
	}
	switch {
	case best.TCP.Outcome == probe.Works:
		e.visitJoinable(ctx, v, best)
	case best.TCP.Outcome == probe.Refused && len(others) == 0 && !e.Running && !e.Beside:
		v.findings.warn("gossip", fmt.Sprintf("%v is this node's own address, and its daemon is not running", best.at),
			"Start `p2pd serve` here. To join another node, give that one's address.")
	default:
		e.explainSeed(ctx, v, best)
	}
}

func resolve(ctx context.Context, v *visit, seed string) (addresses []netip.AddrPort) {
	host, ports, err := hostport.Parse(seed, 0)
	if err != nil {
		v.findings.fail("name", err.Error(), "Correct --join.")
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		v.findings.fail("name", "the name does not resolve: "+err.Error(), "Correct --join, add the name to DNS or /etc/hosts, or give the address.")
	}
	if ports[0] == 0 { // Joining tries both.
		ports = []uint16{rendezvous.DefaultGossipPort, rendezvous.DefaultLinkPort}
	}
	for _, port := range ports {
		for _, ip := range ips {
			addresses = append(addresses, netip.AddrPortFrom(ip.Unmap(), port))
		}
	}
	return addresses
}

func (e *exam) explainSeed(ctx context.Context, v *visit, g gossiped) {
	if g.TCP.Outcome == probe.Silent && e.reportBlackHole(ctx, v, g.at.Addr()) {
		return
	}
	switch {
	case g.TCP.Outcome == probe.WrongKey && e.keyless:
		v.findings.ok("gossip", fmt.Sprintf("%v answers; the other checks need the key", g.at))
	default:
		text, remedy := e.explain(attempt{Result: g.TCP, service: "gossip", protocol: "TCP", at: g.at})
		v.findings.fail("gossip", text, remedy)
	}
}

// reportBlackHole looks for one on the way to a silent seed, whose list of members may be too long for one packet.
// It supposes that the seed has this node's link port.
func (e *exam) reportBlackHole(ctx context.Context, v *visit, seed netip.Addr) bool {
	paths, _ := e.probeLinks(ctx, netip.AddrPortFrom(seed, e.LinkPort)) // with none, the silence is reported as it is
	for _, p := range paths {
		if p.TCP.Outcome == probe.BlackHole {
			e.reportPath(v, proto.LevelFail, p, true)
			return true
		}
	}
	return false
}

// visitJoinable takes a seed at either of its ports, each of which serves both gossip and links over TCP.
func (e *exam) visitJoinable(ctx context.Context, v *visit, g gossiped) {
	joined, err := e.probeLinks(ctx, g.at)
	if err != nil {
		v.cannotProbe(err)
		return
	}
	m := whoIs(g, joined)
	switch {
	case slices.ContainsFunc(e.Live, func(live rendezvous.Member) bool { return live.Name == m.Name }):
		v.findings.ok("join", fmt.Sprintf("it is node %s, a member", m.Name)) // and is probed as one
		return
	case m.Name == "":
		v.findings.ok("join", "it is in a cluster of "+count(len(g.Members), "node"))
	default:
		v.findings.ok("join", fmt.Sprintf("it is node %s, in a cluster of %s", m.Name, count(len(g.Members), "node")))
	}

	paths, gossip, err := e.probeNode(ctx, m, []gossiped{g})
	if err != nil {
		v.cannotProbe(err)
		return
	}
	// A tunnel or a forwarded port is a path too, although the node does not advertise it.
	isThatNode := func(p probe.Path) bool { return reachesDaemon(p) && (p.Node == "" || p.Node == m.Name) }
	if !slices.ContainsFunc(paths, isThatNode) && slices.ContainsFunc(joined, isThatNode) {
		v.findings.tip("path", fmt.Sprintf("through %v alone, since none of the addresses that it advertises leads to it", g.at),
			"For nodes that join elsewhere to dial it too, "+advice.Open(advice.Node{Member: m}).Text+".")
		paths = joined
	}
	e.judgeNode(v, m.Name, paths, gossip)
}

// whoIs finds a seed among the members that it lists. Gossip does not say which is the speaker, but a link's hello does.
// If none got through and the address does not settle it, the result has that address and no name.
func whoIs(g gossiped, joined []probe.Path) rendezvous.Member {
	for _, m := range g.Members {
		if slices.ContainsFunc(joined, func(p probe.Path) bool { return p.Node == m.Name }) {
			return m
		}
	}
	holders := slices.DeleteFunc(slices.Clone(g.Members), func(m rendezvous.Member) bool {
		return !slices.ContainsFunc(m.Addresses, func(a rendezvous.Address) bool { return a.Gossip() == g.at || a.Link() == g.at })
	})
	if len(holders) == 1 {
		return holders[0]
	}
	return rendezvous.Member{Addresses: []rendezvous.Address{{IP: g.at.Addr(), LinkPort: g.at.Port(), GossipPort: g.at.Port()}}}
}
