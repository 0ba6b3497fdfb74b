package link

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"p2pd/internal/netif"
)

// maxPaths is above what eight NICs with both address families need.
const maxPaths = 64

// sharedSpace is RFC 6598, which overlay networks and some clouds use as private.
var sharedSpace = netip.MustParsePrefix("100.64.0.0/10")

// route is one way that might reach a peer.
type route struct {
	transport Transport
	nic       string
	local     netip.Addr
	remote    netip.AddrPort
	forced    bool // the kernel would choose another interface
	neighbor  bool // the peer is in the subnet of one of this node's interfaces
	public    bool // used only while no private route works
}

// bind ties a socket to the route's interface, since a source address alone does not choose it.
func (r route) bind(fd uintptr) {
	if r.forced {
		// Kernels before 5.7 refuse this to the unprivileged. The source address then still picks a policy route.
		_ = unix.BindToDevice(int(fd), r.nic)
	}
}

// survey is what is needed to list routes.
type survey struct {
	addresses  []netif.Address
	filter     netif.Filter
	listening  netip.AddrPort // this node's own; an invalid address means all
	transports []Transport
	source     func(netip.AddrPort) (netip.Addr, bool)
}

// routes lists what is worth trying to reach a peer with the given addresses, best first.
func (s survey) routes(remotes []netip.AddrPort) []route {
	var routes []route
	for _, transport := range s.transports {
		for _, remote := range remotes {
			for _, r := range s.routesTo(remote, remotes) {
				r.transport = transport
				routes = append(routes, r)
			}
		}
	}
	slices.SortStableFunc(routes, func(a, b route) int { return a.cost() - b.cost() })
	return routes[:min(len(routes), maxPaths)]
}

func (r route) cost() int {
	cost := 0
	if r.public {
		cost += 2
	}
	if r.forced {
		cost++
	}
	return cost
}

func (s survey) routesTo(remote netip.AddrPort, all []netip.AddrPort) []route {
	ip := remote.Addr()
	// A bridge with the same address on every host leads back here, unless the port shows another daemon on this host.
	if owner := netif.Owner(s.addresses, ip); owner != "" {
		if remote == s.listening || remote.Port() == s.listening.Port() && !s.listening.Addr().IsValid() {
			return nil
		}
		return []route{{nic: owner, local: ip, remote: remote}}
	}
	source, routed := s.source(remote)
	usual := netif.Owner(s.addresses, source)
	onLink := slices.ContainsFunc(s.addresses, func(a netif.Address) bool { return a.Prefix.Contains(ip) })
	public := !onLink && !ip.IsPrivate() && !sharedSpace.Contains(ip)

	var routes []route
	if routed && s.filter.Allows(usual) {
		routes = append(routes, route{nic: usual, local: source, remote: remote, neighbor: onLink, public: public})
	}
	for _, a := range s.addresses {
		local := a.Prefix.Addr()
		if local.IsLoopback() || local.Is4() != ip.Is4() || !s.filter.Allows(a.Interface) ||
			slices.ContainsFunc(routes, func(r route) bool { return r.nic == a.Interface }) {
			continue
		}
		// An interface that shares a subnet with the peer is used for that subnet alone.
		sharesSubnet := slices.ContainsFunc(all, func(r netip.AddrPort) bool { return a.Prefix.Contains(r.Addr()) })
		if a.Prefix.Contains(ip) || !onLink && !sharesSubnet {
			routes = append(routes, route{nic: a.Interface, local: local, remote: remote, forced: true, neighbor: onLink, public: public})
		}
	}
	return routes
}
