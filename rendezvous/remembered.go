package rendezvous

// A node with no seeds can find its cluster again after a restart if it remembers the members. Those that have restarted
// too may have found their ports taken. So each node has spare gossip ports, which any other can work out from its name.

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/wire"
)

const (
	// The spare ports are among those that Linux hands out as free ones, where no service is expected.
	spareCount            = 4
	firstSpare, lastSpare = 49152, 60999

	// The search goes on at an interval that doubles between these bounds.
	minSearchInterval = 50 * time.Millisecond
	maxSearchInterval = time.Second
	// spareDelay spares other programs' ports a call while a member is only slow to start.
	spareDelay = 500 * time.Millisecond
	// After searchTime, a member that is still missing is like any other that is lost.
	searchTime = 2 * time.Minute
)

// SparePorts returns the gossip ports at which those who remember a node look for it, if it is not where it was.
func SparePorts(cluster, node string) []uint16 {
	digest := sha256.Sum256(wire.Writer(nil).Text(cluster).Text(node))
	ports := make([]uint16, spareCount)
	for i := range ports {
		ports[i] = firstSpare + binary.BigEndian.Uint16(digest[2*i:])%(lastSpare-firstSpare+1)
	}
	return ports
}

// searchRemembered joins the remembered members until each has been seen.
func (c *Cluster) searchRemembered() {
	missing := slices.Clone(c.config.Remembered)
	began := awake.Now()
	for interval := minSearchInterval; awake.Since(began) < searchTime; interval = min(2*interval, maxSearchInterval) {
		missing = slices.DeleteFunc(missing, func(m Member) bool { return c.isLive(m.Name) })
		if len(missing) == 0 {
			return
		}

		withSpares := awake.Since(began) > spareDelay
		for _, m := range few(missing) {
			for _, address := range c.whereToLook(m, withSpares) {
				// Nothing waits for an attempt, since whatever has taken a port may never answer.
				c.workers.Go(func() { _ = c.enter(address) })
			}
		}

		if !c.pause(interval) {
			return
		}
	}
}

// searchMoved looks for a member that has just been lost. One that restarts on other ports usually finds the others
// itself, but it cannot find a hidden node.
func (c *Cluster) searchMoved(m Member) {
	c.mu.Lock()
	lost, isLost := c.lost[m.Name]
	mustSearch := c.config.HasSpares && c.wasHidden && isLost && awake.Since(lost.since) < searchTime
	c.mu.Unlock()
	if !mustSearch {
		return
	}

	addresses := c.Entrances(m.Name)
	if !m.hidden() {
		addresses = append(addresses, m.Addresses...)
	}
	m.Addresses = addresses
	for _, address := range c.whereToLook(m, true) {
		c.workers.Go(func() { _ = c.enter(address) })
	}
}

// whereToLook begins with the link ports, since a firewall may leave no other open.
func (c *Cluster) whereToLook(m Member, withSpares bool) (addresses []netip.AddrPort) {
	for _, a := range m.Addresses {
		ports := []uint16{a.LinkPort}
		if withSpares {
			ports = append(ports, a.GossipPort)
			ports = append(ports, SparePorts(c.config.Cluster, m.Name)...)
		}
		for _, port := range ports {
			address := netip.AddrPortFrom(a.IP, port)
			if !slices.Contains(addresses, address) {
				addresses = append(addresses, address)
			}
		}
	}
	return addresses
}
