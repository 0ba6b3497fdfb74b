package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/hostport"
)

const (
	// Joining is tried at an interval that doubles between these bounds, and never stops:
	// memberlist alone does not heal a long split.
	minJoinInterval = 100 * time.Millisecond
	maxJoinInterval = 4 * time.Second
	// joinFanout is how many addresses of one seed, and how many lost nodes, are tried in a round.
	joinFanout = 4

	// A lost node is listed and tried for this long. After that it is up to the seeds.
	lostRetention = 24 * time.Hour
	maxLost       = 4096
)

// ErrWrongKey means that another node could not decrypt this one's gossip, or the reverse.
var ErrWrongKey = errors.New("the two nodes hold different cluster keys: copy one key file to both")

var errWrongCluster = errors.New("the two nodes name different clusters")

type seed struct {
	text, host string
	port       uint16
}

func parseSeeds(texts []string) ([]seed, error) {
	var seeds []seed
	for _, text := range texts {
		host, ports, err := hostport.Parse(text, DefaultGossipPort)
		if err != nil {
			return nil, fmt.Errorf("seed %w", err)
		}
		seeds = append(seeds, seed{text, host, ports[0]})
	}
	return seeds, nil
}

// Problems returns why each seed that is not a member could not be joined.
func (c *Cluster) Problems() []error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var problems []error
	for _, text := range slices.Sorted(maps.Keys(c.seedProblems)) {
		problems = append(problems, fmt.Errorf("cannot join %s: %w", text, c.seedProblems[text]))
	}
	return problems
}

func (c *Cluster) keepJoining() {
	// Each seed has its own loop, so that one that is slow to fail delays no other.
	for _, s := range c.seeds {
		c.workers.Go(func() { c.repeat(minJoinInterval, func() { c.recordSeed(s, c.joinSeed(s)) }) })
	}
	c.workers.Go(func() { c.repeat(maxJoinInterval, c.rejoinSome) })
	c.repeat(maxJoinInterval, func() {
		if changed, _ := c.refreshAddresses(); changed { // with no address for now, the old ones are the best guess
			_ = c.list.UpdateNode(leaveTimeout) // the next sync carries it otherwise
		}
	})
}

func (c *Cluster) repeat(interval time.Duration, f func()) {
	for ; ; interval = min(2*interval, maxJoinInterval) {
		f()
		select {
		case <-c.ctx.Done():
			return
		case <-time.After(interval):
		}
	}
}

func (c *Cluster) joinSeed(s seed) error {
	ctx, cancel := context.WithTimeout(c.ctx, gossipTimeout)
	defer cancel()
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", s.host)
	if err != nil {
		return err
	}
	known := c.liveAddresses()
	var targets []string
	for _, ip := range ips {
		if address := netip.AddrPortFrom(ip.Unmap(), s.port); !known[address] {
			targets = append(targets, address.String())
		}
	}
	if err := c.joinAny(targets); err != nil && (len(targets) == len(ips) || errors.Is(err, ErrWrongKey)) {
		return err
	}
	return nil
}

func (c *Cluster) recordSeed(s seed, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil || c.ctx.Err() != nil {
		delete(c.seedProblems, s.text)
		return
	}
	if before := c.seedProblems[s.text]; before == nil || before.Error() != err.Error() {
		c.warnings.Warn("cannot join yet, and will keep trying", "seed", s.text, "cause", err)
	}
	c.seedProblems[s.text] = err
}

func (c *Cluster) liveAddresses() map[netip.AddrPort]bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := map[netip.AddrPort]bool{}
	for _, m := range c.live {
		for _, a := range m.Addresses {
			known[a.Gossip()] = true
		}
	}
	return known
}

func (c *Cluster) rejoinSome() {
	var attempts sync.WaitGroup
	for _, m := range few(c.lostMembers()) {
		attempts.Go(func() { c.rejoin(m) })
	}
	attempts.Wait()
}

func few[T any](items []T) []T {
	rand.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items[:min(len(items), joinFanout)]
}

// lostMembers also forgets those that have been lost for too long.
func (c *Cluster) lostMembers() []Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	var members []Member
	for name, m := range c.lost {
		if awake.Since(m.since) > lostRetention || len(c.lost) > maxLost || len(m.Addresses) == 0 {
			delete(c.lost, name)
			delete(c.transport.working, name)
			c.notify()
			continue
		}
		members = append(members, m.Member)
	}
	return members
}

// joinAny tries a few of the targets at once. It fails only if they all do, with the most telling error.
func (c *Cluster) joinAny(targets []string) error {
	targets = few(targets)
	results := make([]error, len(targets))
	var attempts sync.WaitGroup
	for i := range results {
		attempts.Go(func() { results[i] = c.join(targets[i]) })
	}
	attempts.Wait()
	switch {
	case len(results) == 0 || slices.Contains(results, nil):
		return nil
	case slices.Contains(results, ErrWrongKey):
		return ErrWrongKey
	}
	return results[0]
}

func (c *Cluster) join(target string) error {
	_, err := c.list.Join([]string{target})
	if err == nil {
		return nil
	}
	// memberlist flattens the cause into text, inside a list of one.
	text := errors.Unwrap(err).Error()
	switch {
	case explainGossip(text) != nil:
		return explainGossip(text)
	case strings.HasSuffix(text, io.EOF.Error()), strings.HasSuffix(text, syscall.ECONNRESET.Error()):
		return errors.New("it hung up: it names another --cluster, or that is not a p2pd gossip port")
	}
	return errors.New(strings.TrimPrefix(text, "failed to join "+target+": "))
}
