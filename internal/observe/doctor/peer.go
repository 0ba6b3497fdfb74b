package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"p2pd/internal/probe"
	"p2pd/internal/proto"
	"p2pd/internal/version"
	"p2pd/link"
	"p2pd/rendezvous"
)

// maxGossipAddresses bounds the member lists that are fetched from one node. The best addresses come first.
const maxGossipAddresses = 8

// gossiped is what came of trying one gossip address.
type gossiped struct {
	rendezvous.Probed
	at netip.AddrPort
}

func (e *exam) probeGossip(ctx context.Context, addresses []netip.AddrPort) ([]gossiped, error) {
	addresses = addresses[:min(len(addresses), maxGossipAddresses)]
	found, errs := make([]gossiped, len(addresses)), make([]error, len(addresses))
	var probes sync.WaitGroup
	for i, at := range addresses {
		found[i].at = at
		probes.Go(func() {
			found[i].Probed, errs[i] = rendezvous.Probe(ctx, rendezvous.Config{Keys: e.Keys, Cluster: e.Cluster}, at)
		})
	}
	probes.Wait()
	return found, cmp.Or(errs...)
}

// visitMember also has the daemon try its other ways to the member, and the member's way back.
func (e *exam) visitMember(ctx context.Context, v *visit, m rendezvous.Member) {
	v.peer.Member = m
	var exploring sync.WaitGroup
	if e.Explore != nil {
		exploring.Go(func() { v.peer.Reach = e.Explore(ctx, m.Name) })
	}
	paths, gossip, err := e.probeNode(ctx, m, nil)
	exploring.Wait()
	if err != nil {
		v.cannotProbe(err)
		return
	}
	e.judgeNode(v, m.Name, paths, gossip)
}

// probeNode probes a node's ports. A seed's gossip port has been tried already, and is passed in.
func (e *exam) probeNode(ctx context.Context, m rendezvous.Member, gossip []gossiped) ([]probe.Path, []gossiped, error) {
	onThisHost := len(gossip) > 0 && e.isLocal(gossip[0].at.Addr())
	var links, gossipAt []netip.AddrPort
	for _, a := range m.Addresses {
		if onThisHost || !e.isOwn(a.Link(), e.LinkPort) {
			links, gossipAt = append(links, a.Link()), append(gossipAt, a.Gossip())
		}
	}
	var gossipErr error
	var gossiping sync.WaitGroup
	if gossip == nil {
		gossiping.Go(func() { gossip, gossipErr = e.probeGossip(ctx, gossipAt) })
	}
	paths, err := e.probeLinks(ctx, links...)
	gossiping.Wait()
	return paths, gossip, cmp.Or(err, gossipErr)
}

func (v *visit) cannotProbe(err error) {
	v.findings.fail("probe", "cannot probe: "+err.Error(), "Correct that on this host, and run this again.")
}

// visitLost only warns, since a node that was stopped on purpose is listed for a day.
func (e *exam) visitLost(ctx context.Context, v *visit, m rendezvous.Member) {
	v.peer.Member = m
	paths, gossip, err := e.probeNode(ctx, m, nil)
	if err != nil {
		v.cannotProbe(err)
		return
	}
	e.judgeNode(v, m.Name, paths, gossip)
	for i := range v.findings {
		if v.findings[i].Level == proto.LevelFail {
			v.findings[i].Level = proto.LevelWarn
		}
	}
	if v.findings.worst() == 0 {
		v.findings.warn("gossip", "it answers, but gossip has not taken it back yet", "Wait a few seconds. If it stays lost, run `p2pd doctor` there.")
	}
}

// judgeNode does no I/O but to read this host's MTUs. An empty name accepts whoever answers.
func (e *exam) judgeNode(v *visit, name string, paths []probe.Path, gossip []gossiped) {
	for i, p := range paths {
		if p.Node != "" && name != "" && p.Node != name {
			paths[i].TCP, paths[i].QUIC = probe.Result{Outcome: probe.OtherNode}, probe.Result{Outcome: probe.OtherNode}
		}
	}
	switch {
	case slices.ContainsFunc(paths, e.carries):
		judgeWayBack(v)
		e.judgePaths(v, paths)
		judgeGossip(v, gossip)
		judgeRelease(v, v.paths[0].Release)
	case v.peer.Path() != proto.PathUnknown && !slices.ContainsFunc(paths, reachesDaemon):
		e.judgeDetour(v)
	case len(v.peer.Member.Anchors) > 0 && !slices.ContainsFunc(paths, reachesDaemon):
		judgeSilentHidden(v)
	case len(paths) == 0:
		v.findings.fail("link", "no interface in use here has a route to an address of that node",
			"Add a route, widen --interface here, or give that node an address that this host can reach with --advertise.")
	default:
		e.judgeFailure(v, paths, gossip)
	}
}

// reachesDaemon reports whether a path that does not work got as far as the right daemon, so that no NAT is to blame.
func reachesDaemon(p probe.Path) bool { return p.TCP.Outcome >= probe.OtherVersion }

// judgeFailure is for a node to which nothing works.
func (e *exam) judgeFailure(v *visit, paths []probe.Path, gossip []gossiped) {
	alive := slices.ContainsFunc(gossip, func(g gossiped) bool { return g.TCP.Outcome == probe.Works })
	// One cause usually stops every path and gossip too, so only the most telling is given.
	// A bridge's address that this host has too tells nothing of that node.
	if outward := slices.DeleteFunc(slices.Clone(paths), func(p probe.Path) bool { return p.Local }); len(outward) > 0 {
		paths = outward
	}
	best := slices.MaxFunc(paths, func(a, b probe.Path) int { return cmp.Compare(a.TCP.Outcome, b.TCP.Outcome) })
	e.reportPath(v, proto.LevelFail, best, alive)
}

func (e *exam) dials(transport link.Transport) bool { return slices.Contains(e.Transports, transport) }

func (e *exam) carries(p probe.Path) bool {
	return e.dials(link.TCP) && p.TCP.Outcome == probe.Works || e.dials(link.QUIC) && p.QUIC.Outcome == probe.Works
}

// reportPath explains the first of a path's transports that does not work.
func (e *exam) reportPath(v *visit, level string, p probe.Path, alive bool) {
	a := attempt{p.TCP, "link", "TCP", p.Remote, p, alive || p.QUIC.Outcome == probe.Works}
	if p.TCP.Outcome == probe.Works {
		a.Result, a.protocol, a.alive = p.QUIC, "UDP", true
	}
	text, remedy := e.explain(a)
	check := "link"
	if a.Outcome == probe.BlackHole {
		check, level = "mtu", proto.LevelFail // links would open on it, and then stall
	}
	v.findings.add(level, check, text, remedy)
}

func (e *exam) judgePaths(v *visit, paths []probe.Path) {
	unconnected := 0
	for _, p := range paths {
		if e.carries(p) {
			v.paths = append(v.paths, p)
		}
		tcp, quic := p.TCP.Outcome == probe.Works, p.QUIC.Outcome == probe.Works
		if tcp {
			v.findings.ok("link", describePath(p))
			judgeMTU(v, p)
		}
		switch {
		case tcp && (quic || !e.dials(link.QUIC)):
		case tcp || quic || p.Neighbor || p.TCP.Outcome == probe.BlackHole:
			e.reportPath(v, proto.LevelWarn, p, false)
		default: // links try every pair of interface and address, and many are not meant to meet
			unconnected++
		}
	}
	if unconnected > 0 {
		v.findings.ok("link", "not used: "+count(unconnected, "pair")+" of addresses that share no network")
	}
}

func describePath(p probe.Path) string {
	text := fmt.Sprintf("%s to %v: TCP", p.Interface, p.Remote)
	if p.QUIC.Outcome == probe.Works {
		text += ", QUIC"
	} else {
		text += " but no UDP"
	}
	text += ", " + milliseconds(p.RTT)
	if p.Local { // on loopback the window limits a segment, not the MTU
		return text
	}
	return fmt.Sprintf("%s, MTU %d", text, p.MTU)
}

// judgeMTU leaves routed paths alone, where a smaller MTU is usual and ICMP reports it.
func judgeMTU(v *visit, p probe.Path) {
	if own := interfaceMTU(p.Interface); p.Neighbor && !p.Local && p.MTU < own {
		v.findings.warn("mtu", fmt.Sprintf("%s has MTU %d, but %v in its subnet takes only %d", p.Interface, own, p.Remote.Addr(), p.MTU),
			fmt.Sprintf("Give the whole subnet one MTU: raise it there, or run `ip link set %s mtu %d` here.", p.Interface, p.MTU))
	}
}

// judgeGossip is for a node that links reach. Gossip takes those wherever its own port is closed, so that is no fault.
func judgeGossip(v *visit, gossip []gossiped) {
	if len(gossip) == 0 {
		return
	}
	switch best := bestGossip(gossip); {
	case best.TCP.Outcome != probe.Works:
		v.findings.ok("gossip", fmt.Sprintf("over links, since %v cannot be dialled", best.at))
	case best.UDP.Outcome != probe.Works:
		v.findings.ok("gossip", fmt.Sprintf("%v: TCP, and links in place of UDP", best.at))
	default:
		v.findings.ok("gossip", fmt.Sprintf("%v: TCP, UDP", best.at))
	}
}

func bestGossip(gossip []gossiped) gossiped {
	return slices.MaxFunc(gossip, func(a, b gossiped) int {
		return cmp.Or(cmp.Compare(a.TCP.Outcome, b.TCP.Outcome), cmp.Compare(a.UDP.Outcome, b.UDP.Outcome))
	})
}

func judgeRelease(v *visit, release string) {
	if release == version.Release {
		v.findings.ok("version", "same key, cluster and release")
		return
	}
	v.findings.warn("version", fmt.Sprintf("it runs p2pd %.32s, and this is %s", cmp.Or(release, "of an unstated release"), version.Release),
		"The two share a protocol and can work together. Install one release on both when you can.")
}
