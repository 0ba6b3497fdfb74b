package link

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"p2pd/internal/netif"
)

const (
	// maxDirect is above what eight NICs with both address families need.
	maxDirect = 64
	// maxPaths leaves room for the other kinds.
	maxPaths = maxDirect + 32
)

// sharedSpace is RFC 6598, which overlay networks and some clouds use as private.
var sharedSpace = netip.MustParsePrefix("100.64.0.0/10")

// route is one way that might reach a peer. Only a direct one has a remote address.
type route struct {
	transport Transport
	nic       string
	local     netip.Addr
	remote    netip.AddrPort
	forced    bool // the kernel would choose another interface
	neighbor  bool // the peer is in the subnet of one of this node's interfaces
	public    bool // the address is neither private nor in such a subnet
	tunnel    bool // this node joined by the address, and the peer does not advertise it

	peer    string // set unless the route is direct
	reverse bool   // the peer is asked to dial this node
	relay   string // the member that passes the bytes on
}

func kindOf(reverse bool, relay string) Kind {
	switch {
	case relay != "":
		return Relayed
	case reverse:
		return Reverse
	}
	return Direct
}

func (r route) kind() Kind { return kindOf(r.reverse, r.relay) }

// proxied reports whether the route's socket may end long before the peer.
func (r route) proxied() bool { return r.relay != "" || r.tunnel }

// tier ranks routes. One carries data only while none of a lower tier works.
type tier int

const (
	privateTier tier = iota
	publicTier
	tunnelTier
	reverseRailTier // to one interface of this node
	reverseTier     // to wherever the peer can
	relayedTier
)

func (r route) tier() tier {
	switch {
	case r.relay != "":
		return relayedTier
	case r.reverse && r.local.IsValid():
		return reverseRailTier
	case r.reverse:
		return reverseTier
	case r.tunnel:
		return tunnelTier
	case r.public:
		return publicTier
	}
	return privateTier
}

// describe completes "the path".
func (r route) describe() string {
	switch r.kind() {
	case Relayed:
		return fmt.Sprintf("through node %q", r.relay)
	case Reverse:
		return "dialled in reverse to " + cmp.Or(r.nic, "this node")
	default:
		return fmt.Sprintf("from %s to %v", r.nic, r.remote)
	}
}

// directRoutes lists those to a peer's own addresses, and then those to where this node has joined it. It takes the peer's lock.
func (e *Endpoint) directRoutes(p *peer, transports []Transport) ([]route, error) {
	p.mu.Lock()
	advertised, joinedAt := p.addresses, p.joinedAt
	p.mu.Unlock()

	addresses, err := e.interfaces.List()
	if err != nil {
		return nil, err
	}
	s := survey{addresses, e.config.Interfaces, netip.AddrPortFrom(e.config.Bind, e.Port()), transports, netif.Source}
	routes := s.routes(advertised)
	if joinedAt.IsValid() && !slices.Contains(advertised, joinedAt) {
		r := routeTo(joinedAt, TCP)
		r.nic, r.tunnel = netif.Owner(addresses, r.local), true
		routes = append(routes, r)
	}
	return routes, nil
}

// routeTo returns the route that the kernel would choose. If it has none, dialling says so.
func routeTo(remote netip.AddrPort, transport Transport) route {
	local, _ := netif.Source(remote)
	return route{transport: transport, local: local, remote: remote}
}

// indirectRoutes lists the ways to a peer that this node may be unable to dial. It needs the peer's lock.
func (e *Endpoint) indirectRoutes(p *peer) []route {
	var routes []route
	if p.anchored() || p.hidden() && len(e.keeper.goBetweens()) > 0 {
		routes = append(routes, reverseRoute(p.name))
	}
	return append(routes, e.relayRoutes(p)...)
}

// reverseRails returns a reverse route for each interface that shares a subnet with the peer, if several do.
// Left to itself, the peer would dial the same one each time.
func reverseRails(peer string, direct []route) (rails []route) {
	for _, r := range direct {
		listed := slices.ContainsFunc(rails, func(rail route) bool { return rail.nic == r.nic })
		if r.neighbor && !listed {
			rails = append(rails, route{transport: TCP, peer: peer, reverse: true, nic: r.nic, local: r.local})
		}
	}
	if len(rails) < 2 {
		return nil
	}
	return rails
}

func reverseRoute(peer string) route { return route{transport: TCP, peer: peer, reverse: true} }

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
	return routes[:min(len(routes), maxDirect)]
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
