package rendezvous

import (
	"fmt"
	"net/netip"
	"strings"
	"time"
)

// meetPoll is how often Meet looks whether the node has turned up in some other way.
const meetPoll = 50 * time.Millisecond

// Meet joins one node now, trying all of the addresses at once. Unlike a seed, it is not tried again.
// It must not be called during Close.
func (c *Cluster) Meet(node string, addresses []netip.AddrPort) error {
	if c.isLive(node) {
		return nil
	}
	results := make(chan string, len(addresses))
	for _, address := range addresses {
		c.workers.Go(func() {
			cause := "another node answered"
			err := c.enter(address)
			if err != nil {
				cause = err.Error()
			}
			results <- fmt.Sprintf("%v: %s", address, cause)
		})
	}

	// A node that cannot be dialled may be known to a member that this one has met before.
	var causes []string
	for !c.isLive(node) {
		if len(causes) == len(addresses) {
			return fmt.Errorf("cannot join node %q at %s", node, strings.Join(causes, "; or at "))
		}
		select {
		case cause := <-results:
			causes = append(causes, cause)
		case <-time.After(meetPoll):
		}
	}
	return nil
}

func (c *Cluster) isLive(node string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, live := c.live[node]
	return live
}
