package rendezvous

import (
	"fmt"
	"slices"
	"sync"

	"p2pd/internal/awake"
)

// find returns an address of m at which a node of that name answers, other than this one.
func (c *Cluster) find(m Member) (Address, bool) {
	ctx, cancel := awake.WithTimeout(c.ctx, gossipTimeout)
	defer cancel()
	found := make([]bool, len(m.Addresses))
	var questions sync.WaitGroup
	for i, address := range m.Addresses {
		questions.Go(func() {
			node, incarnation, err := c.config.Identify(ctx, address)
			if found[i] = err == nil && node == m.Name && (node != c.config.Node || incarnation != c.config.Incarnation); found[i] {
				cancel()
			}
		})
	}
	questions.Wait()
	if i := slices.Index(found, true); i >= 0 {
		return m.Addresses[i], true
	}
	return Address{}, false
}

// checkName fails, and so does the cluster, if the rival is alive and had the name first.
func (c *Cluster) checkName(rival Member) error {
	address, alive := c.find(rival)
	if !alive {
		return nil
	}
	if rival.Incarnation > c.config.Incarnation {
		c.warnings.Warn("a node that started later has this node's name, and will stop", "address", address.Gossip().String())
		return nil
	}
	err := fmt.Errorf("a live node at %v is named %q already: give this one another --name", address.Gossip(), rival.Name)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.duplicate {
		c.duplicate = true
		c.failed <- err
	}
	return err
}

// rejoin joins a lost node, but not another cluster that has the same key and has been given its address.
func (c *Cluster) rejoin(m Member) {
	address, there := m.Addresses[0], true
	if c.config.Identify != nil {
		address, there = c.find(m)
	}
	if there {
		_ = c.join(m.Name + "/" + address.Gossip().String()) // it is tried again in the next round
	}
}
