package netif

import (
	"sync"
	"time"
)

// cacheLife is short beside any change of addresses, and long beside a burst of new peers.
const cacheLife = time.Second

// Cache shares one listing between many callers, since each costs a netlink dump per interface.
type Cache struct {
	mu        sync.Mutex
	at        time.Time
	addresses []Address
	err       error
}

// List is the package's List. The result must not be changed.
func (c *Cache) List() ([]Address, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.at) > cacheLife {
		c.addresses, c.err = List()
		c.at = time.Now()
	}
	return c.addresses, c.err
}
