package rendezvous

// Packets for a node go by UDP or over the links, and echoes decide which:
//
//	presumed ─a ping is missed, and then an echo─▶ byLinks ◀─────────────────┐
//	    │                                             │                      │ a ping is missed,
//	    └────────an echo returns────▶ byUDP ◀──an echo returns               │ and then an echo
//	                                    └────────────────────────────────────┘
//
// UDP is presumed, so a cluster in which it passes sends next to no echoes and opens no tunnels. But a missed ping
// casts suspicion on a node, so the links come first wherever there is reason to doubt UDP.

import (
	"net/netip"
	"slices"
	"time"

	"p2pd/internal/awake"
)

const (
	// echoTimeout allows for the longest round trip that memberlist's pings can bear.
	echoTimeout = time.Second
	// While packets go over the links, UDP is tried again at an interval that doubles up to this.
	maxEchoInterval = 30 * time.Second
	// deafness is a silence in which a node would have had the answers to several pings.
	deafness = 3 * time.Second
)

type way uint8

const (
	presumed way = iota
	byUDP
	byLinks
)

// route is how packets reach one node. It does no I/O, and is handed the time.
type route struct {
	way     way
	address netip.AddrPort // whose echo last returned first

	nonce    uint64 // of the echoes that are out, or 0
	asked    time.Time
	interval time.Duration // from asked until UDP is tried again
}

// ask notes that echoes are being sent.
func (r *route) ask(now time.Time, nonce uint64) {
	r.nonce, r.asked = nonce, now
	r.interval = min(max(2*r.interval, echoTimeout), maxEchoInterval)
}

func (r *route) answered(nonce uint64, address netip.AddrPort) {
	if r.nonce != 0 && nonce == r.nonce {
		*r = route{way: byUDP, address: address}
	}
}

// expire gives up on echoes that are overdue, and reports whether there were any.
func (r *route) expire(now time.Time) bool {
	if r.nonce == 0 || now.Sub(r.asked) < echoTimeout {
		return false
	}
	r.way, r.nonce = byLinks, 0
	return true
}

func (r *route) retryIsDue(now time.Time) bool {
	return r.way == byLinks && now.Sub(r.asked) >= r.interval
}

// routes is guarded by Cluster.mu.
type routes struct {
	byNode   map[string]*route
	lastUDP  time.Time // when any datagram last came
	echoLost bool      // since then
}

// routeTo returns a node's route, brought up to date. It needs c.mu.
func (c *Cluster) routeTo(m Member) *route {
	r := c.routes.byNode[m.Name]
	if r == nil {
		r = &route{}
		c.routes.byNode[m.Name] = r
	}
	if r.expire(awake.Now()) {
		c.routes.echoLost = true
	}
	if r.way == presumed && c.doubtsUDP(m) {
		r.way = byLinks
	}
	return r
}

// doubtsUDP needs c.mu.
func (c *Cluster) doubtsUDP(m Member) bool {
	isDeaf := c.routes.echoLost && awake.Since(c.routes.lastUDP) > deafness
	return isDeaf || c.self.hidden() || m.hidden() || c.tunnels.isOpen(m.Name)
}

func (c *Cluster) heardUDP() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.routes.lastUDP, c.routes.echoLost = awake.Now(), false
}

// gossipAddresses lists where a node's gossip port may be, best first. It needs c.mu.
func (c *Cluster) gossipAddresses(m Member) (addresses []netip.AddrPort) {
	for _, a := range m.Addresses {
		// An address that this node has too, such as a container bridge's, leads back here.
		if !c.self.listensAt(a.Gossip()) {
			addresses = append(addresses, a.Gossip())
		}
	}
	best := slices.Index(addresses, c.routeTo(m).address)
	if best > 0 {
		addresses[0], addresses[best] = addresses[best], addresses[0]
	}
	return addresses
}

// sendPacket also serves a node that was lost just now, which may yet refute that.
func (c *Cluster) sendPacket(node string, packet []byte) {
	c.mu.Lock()
	m, known := c.member(node)
	if !known {
		c.mu.Unlock()
		return
	}
	r := c.routeTo(m)
	overLinks, retry := r.way == byLinks, r.retryIsDue(awake.Now())
	if _, live := c.live[node]; !live && !m.hidden() && !c.tunnels.isOpen(node) {
		overLinks = false // rejoining it is enough of an attempt to dial
	}
	addresses := c.gossipAddresses(m)
	c.mu.Unlock()

	if retry {
		c.testUDP(node)
	}
	if overLinks {
		c.tunnels.send(m, packet)
	} else {
		c.transport.sendUDP(packet, addresses...)
	}
}

// missedPing is memberlist's DisableTcpPingsForNode, which is its only sign that a ping has gone unanswered.
func (c *Cluster) missedPing(node string) (skipStream bool) {
	c.testUDP(node)
	return false
}

// passesUDP tests the way to a node, and waits for the result.
func (c *Cluster) passesUDP(node string) bool {
	const poll = echoTimeout / 20
	c.testUDP(node)
	for c.pause(poll) {
		c.mu.Lock()
		m, known := c.member(node)
		var r route
		if known {
			r = *c.routeTo(m)
		}
		c.mu.Unlock()
		if r.nonce == 0 {
			return r.way == byUDP
		}
	}
	return false
}
