package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"p2pd/internal/hostport"
	"p2pd/internal/probe"
	"p2pd/internal/proto"
	"p2pd/rendezvous"
)

const (
	// resolveTimeout is what joining allows.
	resolveTimeout = 5 * time.Second
	// maxLinkPorts bounds the ports at which a seed is asked for its name. A cluster usually has one.
	maxLinkPorts = 4
)

func (e *exam) visitSeed(ctx context.Context, v *visit, seed string) {
	addresses := resolve(ctx, v, seed)
	if len(addresses) == 0 {
		return
	}
	others := slices.DeleteFunc(slices.Clone(addresses), func(at netip.AddrPort) bool { return e.isOwn(at, e.GossipPort) })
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
	host, ports, err := hostport.Parse(seed, rendezvous.DefaultGossipPort)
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
	for _, ip := range ips {
		addresses = append(addresses, netip.AddrPortFrom(ip.Unmap(), ports[0]))
	}
	return addresses
}

func (e *exam) explainSeed(ctx context.Context, v *visit, g gossiped) {
	if g.TCP.Outcome == probe.Silent && e.reportBlackHole(ctx, v, g.at.Addr()) {
		return
	}
	if g.TCP.Outcome == probe.HungUp && e.visitLinkPort(ctx, v, g.at) {
		return
	}
	switch outcome := g.TCP.Outcome; {
	case outcome == probe.WrongKey && e.keyless:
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

// visitLinkPort reports whether a seed is a link port, as a forwarded port or the end of a tunnel usually is.
func (e *exam) visitLinkPort(ctx context.Context, v *visit, at netip.AddrPort) bool {
	paths, _ := e.probeLinks(ctx, at) // with none, the failure at the gossip port is reported as it is
	if len(paths) == 0 {
		return false
	}
	best := slices.MaxFunc(paths, func(a, b probe.Path) int { return cmp.Compare(a.TCP.Outcome, b.TCP.Outcome) })

	switch outcome := best.TCP.Outcome; {
	case outcome < probe.WrongKey:
		return false
	case outcome == probe.WrongKey && e.keyless:
		v.findings.ok("link", fmt.Sprintf("%v answers; the other checks need the key", at))
	case outcome != probe.Works:
		e.reportPath(v, proto.LevelFail, best, true)
	case e.isLive(best.Node):
		v.findings.ok("join", fmt.Sprintf("it is the link port of node %s, a member", best.Node)) // and is probed as one
	default:
		v.findings.ok("join", "it is the link port of node "+best.Node)
		e.judgeNode(v, best.Node, paths, nil)
	}
	return true
}

func (e *exam) isLive(node string) bool {
	return slices.ContainsFunc(e.Live, func(m rendezvous.Member) bool { return m.Name == node })
}

func (e *exam) visitJoinable(ctx context.Context, v *visit, g gossiped) {
	m := e.whoIs(ctx, g)
	switch {
	case e.isLive(m.Name):
		v.findings.ok("join", fmt.Sprintf("it is node %s, a member", m.Name)) // and is probed as one
		return
	case m.Name == "":
		v.findings.ok("join", "it is in a cluster of "+count(len(g.Members), "node"))
	default:
		v.findings.ok("join", fmt.Sprintf("it is node %s, in a cluster of %s", m.Name, count(len(g.Members), "node")))
	}
	e.visitNode(ctx, v, m, []gossiped{g})
}

// whoIs finds a seed among the members that it lists. Gossip does not say which is the speaker, so if the address does
// not settle it, the link ports that the members use are asked. If that fails too, the result has those and no name.
func (e *exam) whoIs(ctx context.Context, g gossiped) rendezvous.Member {
	holders := slices.DeleteFunc(slices.Clone(g.Members), func(m rendezvous.Member) bool {
		return !slices.ContainsFunc(m.Addresses, func(a rendezvous.Address) bool { return a.Gossip() == g.at })
	})
	if len(holders) == 1 {
		return holders[0]
	}
	if len(g.Members) == 1 {
		return g.Members[0]
	}
	var all []rendezvous.Address
	for _, m := range g.Members {
		all = append(all, m.Addresses...)
	}
	samePort := slices.DeleteFunc(slices.Clone(all), func(a rendezvous.Address) bool { return a.GossipPort != g.at.Port() })
	var unnamed rendezvous.Member
	var links []netip.AddrPort
	if len(samePort) > 0 { // otherwise the port is a forwarded one
		all = samePort
	}
	for _, a := range all {
		a.IP = g.at.Addr()
		if len(links) < maxLinkPorts && !slices.Contains(links, a.Link()) {
			unnamed.Addresses, links = append(unnamed.Addresses, a), append(links, a.Link())
		}
	}
	paths, _ := e.probeLinks(ctx, links...) // visitNode meets the same error
	for _, m := range g.Members {
		if slices.ContainsFunc(paths, func(p probe.Path) bool { return p.Node == m.Name }) {
			return m
		}
	}
	return unnamed
}
