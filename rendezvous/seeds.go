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
	// gossipPortLead is the head start of a bare host's gossip port over its link port. It allows for a join across an ocean.
	gossipPortLead = 500 * time.Millisecond

	// A lost node is listed and tried for this long. After that it is up to the seeds.
	lostRetention = 24 * time.Hour
	maxLost       = 4096
)

// ErrWrongKey means that another node could not decrypt this one's gossip, or the reverse.
var ErrWrongKey = errors.New("the two nodes hold different cluster keys: copy one key file to both")

var (
	errWrongCluster = errors.New("the two nodes name different clusters")
	errHungUp       = errors.New("it hung up: it names another --cluster, or that is neither the link port nor the gossip port of a p2pd")
)

type seed struct {
	text, host string
	ports      []uint16 // to try, in order
}

func parseSeeds(texts []string) ([]seed, error) {
	var seeds []seed
	for _, text := range texts {
		host, ports, err := hostport.Parse(text, 0)
		if err != nil {
			return nil, fmt.Errorf("seed %w", err)
		}
		if ports[0] == 0 {
			ports = []uint16{DefaultGossipPort, DefaultLinkPort}
		}
		seeds = append(seeds, seed{text, host, ports})
	}
	return seeds, nil
}

// Problems returns why each seed that is not a member could not be joined.
func (c *Cluster) Problems() []error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var problems []error
	for _, text := range slices.Sorted(maps.Keys(c.rounds)) {
		if last := c.rounds[text]; last.isProblem() {
			problems = append(problems, fmt.Errorf("cannot join %s: %w", text, last.failure))
		}
	}
	return problems
}

func (c *Cluster) keepJoining() {
	// Each seed has its own loop, so that one that is slow to fail delays no other.
	for _, s := range c.seeds {
		c.workers.Go(func() { c.repeat(minJoinInterval, func() { c.recordSeed(s, c.joinSeed(s)) }) })
	}
	c.workers.Go(func() { c.repeat(maxJoinInterval, c.rejoinSome) })
	c.workers.Go(c.greetRestarted)
	c.workers.Go(c.searchRemembered)
	c.repeat(maxJoinInterval, func() {
		if changed, _ := c.refreshAddresses(); changed { // with no address for now, the old ones are the best guess
			c.announce()
		}
	})
}

func (c *Cluster) repeat(interval time.Duration, f func()) {
	f()
	for c.pause(interval) {
		f()
		interval = min(2*interval, maxJoinInterval)
	}
}

// joinRound is what came of one attempt to join a seed, whose name may stand for many nodes.
type joinRound struct {
	answers       map[netip.AddrPort]error // of the addresses that were tried
	failure       error                    // the most telling of those, or why the name did not resolve
	leadsToMember bool                     // which may be this node
	allAnswered   bool                     // at every address there is a member, or a host with no daemon
	foundMembers  bool                     // that were not known before
	keyEpoch      int                      // when the round began
}

func (r joinRound) isProblem() bool {
	return r.failure != nil && (!r.leadsToMember || errors.Is(r.failure, ErrWrongKey))
}

func (c *Cluster) joinSeed(s seed) joinRound {
	c.mu.Lock()
	round := joinRound{keyEpoch: c.keyEpoch}
	known, membersBefore := c.knownAddresses(s), len(c.live)
	c.mu.Unlock()

	ctx, cancel := context.WithTimeout(c.ctx, gossipTimeout)
	defer cancel()
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", s.host)
	if err != nil {
		round.failure = err
		return round
	}

	var targets []netip.Addr
	for _, ip := range ips {
		ip = ip.Unmap()
		needsNoJoin := func(port uint16) bool {
			address := netip.AddrPortFrom(ip, port)
			return known[address] || c.isOwnUnboundLoopback(address)
		}
		if !slices.ContainsFunc(s.ports, needsNoJoin) {
			targets = append(targets, ip)
		}
	}

	round.answers = c.joinAll(few(targets), s.ports)
	round.allAnswered = len(targets) <= joinFanout
	round.leadsToMember = len(targets) < len(ips)
	for _, address := range slices.SortedFunc(maps.Keys(round.answers), netip.AddrPort.Compare) {
		err := round.answers[address]
		if err == nil {
			round.leadsToMember = true
			continue
		}
		if round.failure == nil || errors.Is(err, ErrWrongKey) {
			round.failure = err
		}
		if !strings.HasSuffix(err.Error(), syscall.ECONNREFUSED.Error()) {
			round.allAnswered = false
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	round.foundMembers = len(c.live) > membersBefore
	return round
}

// isOwnUnboundLoopback recognises the half of "localhost" that a node bound to the other half does not listen on.
func (c *Cluster) isOwnUnboundLoopback(address netip.AddrPort) bool {
	ip, bound := address.Addr(), c.config.Bind
	c.mu.Lock()
	defer c.mu.Unlock()
	isOwnPort := c.self.listensAt(netip.AddrPortFrom(bound, address.Port()))
	return isOwnPort && ip.IsLoopback() && bound.IsLoopback() && ip.Is4() != bound.Is4()
}

func (c *Cluster) recordSeed(s seed, round joinRound) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil || round.keyEpoch != c.keyEpoch {
		return
	}
	before := c.rounds[s.text]
	isNews := round.isProblem() && (!before.isProblem() || before.failure.Error() != round.failure.Error())
	if isNews {
		c.warnings.Warn("cannot join yet, and will keep trying", "seed", s.text, "cause", round.failure)
	}
	c.rounds[s.text] = round

	for address, err := range round.answers {
		if err == nil {
			delete(c.refusals, address)
		} else if errors.Is(err, ErrWrongKey) {
			c.refusals[address] = awake.Now()
		}
	}
	c.reviewStanding()
}

// knownAddresses returns those that need not be joined. A seed's first round tries members too,
// since they may have been met under another key. A member that has refused is tried until it accepts. It needs c.mu.
func (c *Cluster) knownAddresses(s seed) map[netip.AddrPort]bool {
	_, tried := c.rounds[s.text]
	known := map[netip.AddrPort]bool{}
	for _, m := range c.live {
		for _, a := range m.Addresses {
			_, atGossip := c.refusals[a.Gossip()]
			_, atLink := c.refusals[a.Link()]
			refused := atGossip || atLink
			if tried && !refused || m.Name == c.config.Node {
				known[a.Gossip()], known[a.Link()] = true, true
			}
		}
	}
	return known
}

// greetRestarted joins members that have restarted before anyone missed them. One with no seeds would
// otherwise be alone until some node's next sync with it.
func (c *Cluster) greetRestarted() {
	for {
		select {
		case <-c.ctx.Done():
			return
		case m := <-c.restarted:
			c.rejoin(m)
		}
	}
}

func (c *Cluster) rejoinSome() {
	var attempts sync.WaitGroup
	for _, m := range few(c.lostMembers()) {
		attempts.Go(func() { c.rejoin(m) })
	}
	attempts.Wait()
}

// rejoin joins a node by name, and so never another cluster that has the same key and has been given its address.
func (c *Cluster) rejoin(m Member) {
	err := c.join(m.Name + "/0.0.0.0:0")
	if err != nil { // it is tried again in the next round
		c.searchMoved(m)
	}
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
			delete(c.routes.byNode, name)
			maps.DeleteFunc(c.entrances, func(_ netip.AddrPort, node string) bool { return node == name })
			c.notify()
			continue
		}
		members = append(members, m.Member)
	}
	return members
}

// outcome is what came of joining one address.
type outcome struct {
	at  netip.AddrPort
	err error
}

// joinAll tries the hosts at once.
func (c *Cluster) joinAll(hosts []netip.Addr, ports []uint16) map[netip.AddrPort]error {
	results := make(chan outcome)
	for _, host := range hosts {
		go func() { results <- c.joinHost(host, ports) }()
	}
	answers := map[netip.AddrPort]error{}
	for range hosts {
		a := <-results
		answers[a.at] = a.err
	}
	return answers
}

// joinHost returns what the first port that is open says. If none is, it returns the first port's failure.
func (c *Cluster) joinHost(host netip.Addr, ports []uint16) (failure outcome) {
	answers := make(chan outcome, len(ports))
	for tried, pending := 0, 0; pending > 0 || tried < len(ports); {
		var nextIsDue <-chan time.Time
		if tried < len(ports) {
			at := netip.AddrPortFrom(host, ports[tried])
			tried++
			pending++
			c.workers.Go(func() { answers <- outcome{at, c.enter(at)} })
			nextIsDue = time.After(gossipPortLead)
		}

		select {
		case <-nextIsDue:
		case a := <-answers:
			pending--
			if a.err == nil || errors.Is(a.err, ErrWrongKey) || errors.Is(a.err, errHungUp) {
				return a
			}
			if a.at.Port() == ports[0] {
				failure = a
			}
		}
	}
	return failure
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
		return errHungUp
	}
	return errors.New(strings.TrimPrefix(text, "failed to join "+target+": "))
}
