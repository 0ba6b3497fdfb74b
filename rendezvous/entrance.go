package rendezvous

// A node may be joined at an address that it does not know it has: a forwarded port, or the end of an SSH tunnel.
// That is an entrance. It may be the only way to the node, so the links are told of it.

import (
	"errors"
	"net/netip"
	"slices"

	"p2pd/internal/awake"
	"p2pd/link"
)

// enter joins whichever node is at an address, which may be its link port or its gossip port.
func (c *Cluster) enter(at netip.AddrPort) error {
	c.mu.Lock()
	c.joining = append(c.joining, at)
	c.mu.Unlock()

	err := c.join(at.String())

	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.joining, at)
	c.joining = slices.Delete(c.joining, i, i+1)
	_, isFamiliar := c.live[c.entrances[at]]
	if err == nil && !isFamiliar && c.ctx.Err() == nil {
		c.workers.Go(func() { c.settleIn(at) })
	}
	return err
}

// settleIn follows a join. Where the node is as easy to reach as it says, this opens no connection.
func (c *Cluster) settleIn(at netip.AddrPort) {
	live, _ := c.Members()
	owners := listeningAt(live, at)

	var node string
	var isGossipPort bool
	if len(owners) == 1 {
		node = owners[0].Name
		isGossipPort = !slices.ContainsFunc(owners[0].Addresses, func(a Address) bool { return a.Link() == at })
	} else {
		node = c.learnEntrance(at)
	}
	if node == "" || node == c.config.Node {
		return
	}

	if !c.passesUDP(node) {
		// The news of nodes that joined at about the same time was sent by UDP.
		_ = c.join(at.String()) // the next sync brings it otherwise
	}
	if isGossipPort && c.linkPortFails(node) {
		c.learnEntrance(at)
	}
}

// linkPortFails watches the links' first dials of a node, which follow a join in any case.
func (c *Cluster) linkPortFails(node string) bool {
	const looks = 20
	for range looks {
		if c.config.Links.Reach(node).Outbound != nil {
			return true
		}
		if !c.pause(gossipTimeout / looks) {
			break
		}
	}
	return false
}

// learnEntrance returns the name of the node at an address, or nothing if none answers.
func (c *Cluster) learnEntrance(at netip.AddrPort) string {
	ctx, cancel := awake.WithTimeout(c.ctx, gossipTimeout)
	defer cancel()
	conn, node, err := c.config.Links.DialAddress(ctx, at)
	switch {
	case errors.Is(err, link.ErrSelf):
		node = c.config.Node
	case err != nil:
		return ""
	default:
		conn.Close()
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.entrances[at] = node
	c.notify()
	return node
}

// Entrances returns the addresses at which this node has joined another, apart from that node's own link ports.
func (c *Cluster) Entrances(node string) []Address {
	c.mu.Lock()
	defer c.mu.Unlock()
	var addresses []Address
	for at, leadsTo := range c.entrances {
		if leadsTo == node {
			addresses = append(addresses, Address{IP: at.Addr(), LinkPort: at.Port(), GossipPort: at.Port()})
		}
	}
	slices.SortFunc(addresses, func(a, b Address) int { return a.Link().Compare(b.Link()) })
	return addresses
}

func listeningAt(members []Member, at netip.AddrPort) (found []Member) {
	for _, m := range members {
		if m.listensAt(at) {
			found = append(found, m)
		}
	}
	return found
}
