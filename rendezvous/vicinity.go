package rendezvous

import "p2pd/internal/site"

// SetVicinity tells the members what this node has measured. [Cluster.Members] shows it as soon as it returns.
func (c *Cluster) SetVicinity(v site.Vicinity) {
	c.mu.Lock()
	changed := c.self.Vicinity != v
	c.self.Vicinity = v
	c.mu.Unlock()

	if changed {
		c.announce()
	}
}

// Locations returns the members as package site sees them, in the same order.
func Locations(members []Member) []site.Node {
	nodes := make([]site.Node, len(members))
	for i, m := range members {
		nodes[i] = site.Node{Name: m.Name, Incarnation: m.Incarnation, Site: m.Site, Vicinity: m.Vicinity}
	}
	return nodes
}

// Vicinity returns that of a live member, or else the zero value.
func (c *Cluster) Vicinity(node string) site.Vicinity {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.live[node].Vicinity
}
