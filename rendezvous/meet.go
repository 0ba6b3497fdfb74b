package rendezvous

import (
	"fmt"
	"net/netip"
	"strings"

	"p2pd/internal/site"
)

// Meet joins one node now, trying all of its gossip addresses at once. Unlike a seed, it is not tried again.
// It must not be called during Close.
func (c *Cluster) Meet(node string, addresses []netip.AddrPort) error {
	results := make(chan string, len(addresses))
	for _, address := range addresses {
		c.workers.Go(func() {
			cause := "another node answered"
			if err := c.join(address.String()); err != nil {
				cause = err.Error()
			}
			results <- fmt.Sprintf("%v: %s", address, cause)
		})
	}
	var causes []string
	for !c.isLive(node) {
		if len(causes) == len(addresses) {
			return fmt.Errorf("cannot join node %q at %s", node, strings.Join(causes, "; or at "))
		}
		causes = append(causes, <-results)
	}
	return nil
}

// Vicinity returns that of a live member, or else the zero value.
func (c *Cluster) Vicinity(node string) site.Vicinity {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.live[node].Vicinity
}

func (c *Cluster) isLive(node string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, live := c.live[node]
	return live
}
