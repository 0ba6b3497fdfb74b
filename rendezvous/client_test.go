package rendezvous

// The clients that the tests give Groups, with a data path that moves nothing and checks how it is driven.

import (
	"fmt"
	"math"
	"slices"
	"time"
)

// client is a trainer with one rank. It outlives its daemons, as real ones do.
type client struct {
	world *world
	host  *host
	claim Claim

	daemon *daemon // that has its rank
	rank   *Rank
	path   *fakeMessages

	record   Record
	formed   bool
	firstRun uint64 // of the daemon that formed it
	gone     map[int]Departure
	left     bool
	refusal  string
	noPath   bool
}

func (c *client) String() string { return fmt.Sprintf("rank %d on %s", c.claim.Rank, c.host.name) }

func (c *client) id() groupID { return groupID{c.record.Epoch, c.record.Attempt} }

func (w *world) claim(h *host, rank, size int, token string) *client {
	c := &client{world: w, host: h, gone: map[int]Departure{}}
	w.now = w.now.Add(time.Nanosecond)
	c.claim = Claim{Group: "job", Token: token, Rank: rank, Size: size, Nonce: fmt.Sprint(len(w.clients)), At: w.now}
	w.clients = append(w.clients, c)
	c.attach()
	return c
}

// attach claims the rank, or resumes it, if a daemon is there to take it.
func (c *client) attach() {
	d := c.host.daemon
	if c.left || d == nil || c.daemon == d {
		return
	}
	c.daemon = d
	c.world.log("%v attaches, formed %v", c, c.formed)

	var err error
	if c.formed {
		c.world.seen["resumed"]++
		c.record.Gone = inOrder(c.gone)
		c.rank, err = d.Resume(c.world.now, c.claim, c.record, c)
	} else {
		c.rank, err = d.Claim(c.world.now, c.claim, c)
	}
	if err != nil {
		c.Refused(err.Error())
	}
}

func (c *client) attached() bool { return !c.left && c.daemon != nil && c.daemon.running() }

func (c *client) leave() {
	c.world.log("%v leaves", c)
	if c.attached() {
		c.closePath()
		c.rank.Leave(c.world.now, "has left", true)
	}
	c.left = true
}

func (c *client) Placed(epoch uint64, nodes, sites []string) DataPath {
	d := c.daemon
	c.record.Epoch, c.record.Nodes, c.record.Sites = epoch, nodes, sites
	shared := d.shared[epoch]
	if shared == nil {
		shared = &fakeCollectives{daemon: d, epoch: epoch, resuming: c.formed, peers: map[string]uint64{}}
		d.shared[epoch] = shared
	}
	c.path = &fakeMessages{client: c, shared: shared, away: map[string]bool{}}
	shared.ranks = append(shared.ranks, c.path)

	if c.formed {
		for _, node := range nodes {
			c.path.away[node] = true
			if node != d.host.name {
				shared.peers[node] = forgotten
			}
		}
	}
	return DataPath{c.path, shared}
}

func (c *client) closePath() {
	if c.path == nil {
		return
	}
	shared := c.path.shared
	shared.ranks = slices.DeleteFunc(shared.ranks, func(other *fakeMessages) bool { return other == c.path })
	if len(shared.ranks) == 0 {
		delete(shared.daemon.shared, shared.epoch)
	}
	c.path = nil
}

func (c *client) Unplaced() {
	c.world.seen["unplaced"]++
	c.closePath()
}

func (c *client) Formed(attempt uint64) {
	c.world.seen["formed"]++
	c.formed, c.firstRun, c.record.Attempt = true, c.daemon.run, attempt
}

func (c *client) Refused(reason string) {
	c.world.seen["refused"]++
	c.refusal, c.left = reason, true
}

func (c *client) CutOff(reason string) {
	c.noPath = true
	c.Refused(reason)
}

func (c *client) Gone(d Departure) {
	if !c.formed {
		c.world.violate("%v was told that rank %d %s", c, d.Rank, d.Cause)
	}
	c.world.log("%v hears that rank %d %s", c, d.Rank, d.Cause)
	c.gone[d.Rank] = d
	if d.Rank == c.claim.Rank {
		c.closePath()
		c.Refused(d.Cause)
	}
}

// send sets whether the rank has a send pending.
func (c *client) send() {
	if c.attached() && c.formed {
		c.path.sending = c.world.oneIn(2)
	}
}

type fakeMessages struct {
	client  *client
	shared  *fakeCollectives
	away    map[string]bool
	sending bool
}

func (m *fakeMessages) checkOpen() {
	if m.client.path != m {
		m.client.world.violate("the data path of %v was called after it was closed", m.client)
	}
}

func (m *fakeMessages) Sending(string) bool    { return m.sending }
func (m *fakeMessages) Gone(int, string, bool) { m.checkOpen() }

func (m *fakeMessages) Lose(node string) {
	m.checkOpen()
	m.away[node] = true
}

func (m *fakeMessages) Rejoin(node string) {
	m.checkOpen()
	if !m.away[node] {
		m.client.world.violate("%v rejoined %s, which it had not lost", m.client, node)
	}
	delete(m.away, node)
}

// forgotten stands for the run of a peer that is lost.
const forgotten = math.MaxUint64

// fakeCollectives never has a collective. It follows which run of each peer it would have one with.
type fakeCollectives struct {
	daemon   *daemon
	epoch    uint64
	ranks    []*fakeMessages
	frozen   bool
	resuming bool
	failed   bool
	peers    map[string]uint64 // 0 is the run that formed the group
}

// Position gives the run in place of a number, so that Rejoin learns it.
func (f *fakeCollectives) Position() Position {
	return Position{Settled: f.daemon.run}
}

func (f *fakeCollectives) Complete()                       { f.resuming = false }
func (f *fakeCollectives) Lose(node string)                { f.peers[node] = forgotten }
func (f *fakeCollectives) Rejoin(node string, at Position) { f.peers[node] = at.Settled }
func (f *fakeCollectives) Gone(int, string)                { f.failed = true }
func (f *fakeCollectives) Forsake(int, string)             { f.failed = true }

// Freeze holds that a node announces collectives only when no node remembers
// what an earlier run of one of its peers had announced.
func (f *fakeCollectives) Freeze(frozen bool) {
	w := f.daemon.world
	f.frozen = frozen
	if frozen || f.failed {
		return
	}
	if f.resuming {
		w.violate("%s thawed before its ranks were back", f.daemon.host.name)
	}

	w.seen["thawed"]++
	for node, run := range f.peers {
		if run == forgotten {
			w.violate("%s thawed while %s was away", f.daemon.host.name, node)
		}
		if run <= f.ranks[0].client.formedWith(node) {
			continue
		}
		for _, h := range w.hosts {
			if h.daemon == nil || h.name == node {
				continue
			}
			other := h.daemon.shared[f.epoch]
			if other != nil && !other.failed && other.peers[node] < run {
				w.violate("%s thawed while %s remembered an earlier run of %s", f.daemon.host.name, h.name, node)
			}
		}
	}
}

// formedWith returns the run of a node that formed the client's group.
func (c *client) formedWith(node string) uint64 {
	for _, other := range c.world.clients {
		if other.host.name == node && other.formed && other.id() == c.id() {
			return other.firstRun
		}
	}
	return forgotten
}

// drain stops a daemon as SIGTERM does, and calls then once it has gone.
func (w *world) drain(h *host, then func()) {
	d := h.daemon
	deadline := w.now.Add(w.within(3 * time.Second))

	var poll func()
	poll = func() {
		if !d.running() {
			return
		}
		if !d.Drain(w.now) && w.now.Before(deadline) {
			w.seen["drain waits"]++
			w.after(10*time.Millisecond, poll)
			return
		}
		w.seen["drained"]++
		d.Part()
		w.halt(h, time.Second)
		then()
	}
	poll()
}

// revive starts a node's next daemon. Its clients find that within the given time.
func (w *world) revive(h *host, clientDelay time.Duration) {
	if h.daemon != nil {
		return
	}
	w.boot(h)
	w.gossipBadly(h)
	w.after(w.within(time.Second), w.gossip)
	for _, c := range w.clients {
		if c.host == h {
			w.after(w.within(clientDelay), c.attach)
		}
	}
}
