package rendezvous

// The nodes, links and clock on which the tests step Groups.

import (
	"container/heap"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"
)

const (
	testGrace       = 5 * time.Second
	testRestartWait = 12 * time.Second
	redial          = 150 * time.Millisecond
)

// world is one seed's universe. Everything in it happens in events, one at a time.
type world struct {
	*rand.Rand
	now     time.Time
	events  timers
	posted  uint64
	latency time.Duration

	hosts   []*host
	byName  map[string]*host
	cuts    map[[2]*host]bool
	clients []*client

	// tamper plants a bug: it returns what is sent in place of a message.
	tamper    func(message) []message
	sent      map[kind]int // between different nodes
	seen      map[string]int
	violation error
}

// host is a node over all its runs.
type host struct {
	name    string
	runs    uint64
	daemon  *daemon // nil while none runs
	last    *daemon
	touched bool // some other node has sent it something
}

// daemon is one run of a node, and the Network of its Groups.
type daemon struct {
	*Groups
	world   *world
	host    *host
	run     uint64
	bundles map[string]*bundle
	wakeAt  time.Time
	// lingers is until when what it had sent may still arrive, once it has ended.
	lingers time.Time
	shared  map[uint64]*fakeCollectives // by epoch
	opened  map[string]bool
}

// bundle is one end of the links between two daemons. As in package link, an end
// that is left over from an earlier run, or whose far end has failed, fails when it is next used.
type bundle struct {
	from    *daemon
	to      *host
	far     *bundle
	queue   [][]byte // nil is a heartbeat
	pumping bool
	stalled time.Time
	watched bool
}

func newWorld(seed uint64, nodes int) *world {
	w := &world{
		Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0), latency: time.Millisecond,
		byName: map[string]*host{}, cuts: map[[2]*host]bool{}, sent: map[kind]int{}, seen: map[string]int{},
	}
	for i := range nodes {
		h := &host{name: fmt.Sprintf("n%04d", i)}
		w.hosts = append(w.hosts, h)
		w.byName[h.name] = h
		w.boot(h)
	}
	return w
}

func (w *world) after(delay time.Duration, act func()) {
	w.posted++
	heap.Push(&w.events, &timer{at: w.now.Add(delay), order: w.posted, act: act})
}

func (w *world) runFor(span time.Duration) {
	end := w.now.Add(span)
	for steps := 0; len(w.events) > 0 && !w.events[0].at.After(end) && w.violation == nil; steps++ {
		next := heap.Pop(&w.events).(*timer)
		w.now = next.at
		next.act()
		if steps > 200_000+len(w.hosts)*5000 {
			w.violate("the messages never end")
		}
	}
	w.now = end
}

func (w *world) within(d time.Duration) time.Duration { return time.Duration(w.Int64N(int64(d))) }
func (w *world) oneIn(n int) bool                     { return w.IntN(n) == 0 }
func (w *world) anyHost() *host                       { return w.hosts[w.IntN(len(w.hosts))] }

func (w *world) violate(format string, args ...any) {
	if w.violation == nil {
		w.violation = fmt.Errorf(format, args...)
	}
}

var verbose = flag.Bool("story", false, "print what happens")

func (w *world) log(format string, args ...any) {
	if *verbose && w.violation == nil {
		fmt.Println(w.now.Format("04:05.0000"), fmt.Sprintf(format, args...))
	}
}

func (w *world) boot(h *host) {
	w.log("%s starts", h.name)
	h.runs++
	if h.last != nil {
		h.last.lingers = time.Time{}
	}
	d := &daemon{world: w, host: h, run: h.runs, bundles: map[string]*bundle{}, shared: map[uint64]*fakeCollectives{}, opened: map[string]bool{}}
	config := GroupsConfig{Node: h.name, Incarnation: h.runs << 32, Grace: testGrace, RestartWait: testRestartWait}
	config.Site = fmt.Sprint(h.name, "-", h.runs) // each run has another, which no group that has formed may take up
	d.Groups = NewGroups(w.now, config, d)
	h.daemon, h.last = d, d
}

// halt ends a daemon. What it has sent may arrive for a little longer.
func (w *world) halt(h *host, linger time.Duration) {
	w.log("%s ends", h.name)
	h.daemon.lingers = w.now.Add(linger)
	h.daemon = nil
	w.probe(h)
}

// probe stands for the heartbeats of all who watch a node.
func (w *world) probe(h *host) {
	for _, other := range w.hosts {
		if other.daemon == nil {
			continue
		}
		if b := other.daemon.bundles[h.name]; b != nil && b.watched {
			w.after(w.within(time.Second), func() { b.push(nil) })
		}
	}
}

func (w *world) cut(a, b *host, on bool) {
	w.cuts[[2]*host{a, b}], w.cuts[[2]*host{b, a}] = on, on
	w.probe(a)
	w.probe(b)
}

// members is what gossip says once it has caught up.
func (w *world) members() (live, lost []Member) {
	for _, h := range w.hosts {
		m := Member{Name: h.name, Incarnation: h.runs << 32}
		if h.daemon != nil {
			live = append(live, m)
		} else {
			lost = append(lost, m)
		}
	}
	return live, lost
}

func (w *world) gossip() {
	live, lost := w.members()
	for _, h := range w.hosts {
		if h.daemon != nil {
			h.daemon.SetMembers(w.now, live, lost)
		}
	}
}

// gossipBadly gives a node some of the members, and takes some of those for lost.
func (w *world) gossipBadly(h *host) {
	if h.daemon == nil {
		return
	}
	var live, lost []Member
	for _, other := range w.hosts {
		m := Member{Name: other.name, Incarnation: other.runs << 32}
		switch {
		case other == h || w.oneIn(2):
			live = append(live, m)
		case w.oneIn(2):
			lost = append(lost, m)
		}
	}
	h.daemon.SetMembers(w.now, live, lost)
}

func (d *daemon) running() bool { return d.host.daemon == d }

func (d *daemon) bundle(node string) *bundle {
	if d.bundles[node] == nil {
		d.bundles[node] = &bundle{from: d, to: d.world.byName[node]}
	}
	return d.bundles[node]
}

func (d *daemon) Send(node string, msg []byte) {
	w := d.world
	if w.byName[node] == nil {
		return
	}
	if node != d.host.name {
		w.sent[kind(msg[0])]++
		w.byName[node].touched = true
	}
	if w.tamper == nil {
		d.bundle(node).push(msg)
		return
	}
	m, _ := parseMessage(d.host.name, msg)
	for _, forged := range w.tamper(m) {
		d.bundle(node).push(forged.encode())
	}
}

func (d *daemon) Watch(node string, on bool) {
	if d.world.byName[node] == nil {
		return
	}
	b := d.bundle(node)
	b.watched = on
	if on {
		d.world.after(d.world.within(time.Second), func() { b.push(nil) })
	}
}

func (d *daemon) Open(node string) { d.opened[node] = true }

func (d *daemon) Incarnation(node string) uint64 {
	b := d.bundles[node]
	if b == nil || b.far == nil {
		return 0
	}
	return b.far.from.config.Incarnation
}

func (d *daemon) Unreachable(node string) error {
	b := d.bundles[node]
	if b != nil && b.to.daemon == nil && !b.stalled.IsZero() && d.world.now.Sub(b.stalled) > time.Second {
		return syscall.ECONNREFUSED
	}
	return nil
}

func (d *daemon) Wake(at time.Time) {
	d.wakeAt = at
	d.world.after(at.Sub(d.world.now), func() {
		if d.running() && d.wakeAt.Equal(at) {
			d.Tick(d.world.now)
		}
	})
}

func (b *bundle) push(msg []byte) {
	if msg == nil && !b.watched {
		return
	}
	b.queue = append(b.queue, msg)
	if !b.pumping {
		b.pumping = true
		b.from.world.after(b.from.world.within(b.from.world.latency), b.pump)
	}
}

func (b *bundle) pump() {
	d, w, far := b.from, b.from.world, b.to.daemon
	if d.bundles[b.to.name] != b || !d.running() && (w.now.After(d.lingers) || b.to == d.host) {
		return
	}
	if far == nil || w.cuts[[2]*host{d.host, b.to}] {
		b.stall()
		return
	}
	b.stalled = time.Time{}
	if !b.shakeHands(far) {
		return
	}

	for count := 1 + w.IntN(len(b.queue)); count > 0; count-- {
		msg := b.queue[0]
		b.queue = b.queue[1:]
		if msg == nil {
			continue
		}
		if *verbose {
			m, _ := parseMessage(d.host.name, msg)
			w.log("%s to %s: kind %d of attempt %x, %d claims, %d departures", d.host.name, b.to.name, m.kind, m.id.attempt, len(m.claims), len(m.departures))
		}
		if err := far.Message(w.now, d.host.name, msg); err != nil {
			w.violate("%s broke the protocol: %w", d.host.name, err)
		}
	}
	b.pumping = len(b.queue) > 0
	if b.pumping {
		w.after(w.within(w.latency), b.pump)
	}
}

func (b *bundle) stall() {
	w := b.from.world
	if b.stalled.IsZero() {
		b.stalled = w.now
	}
	if w.now.Sub(b.stalled) > testGrace {
		b.fail(false)
	} else {
		w.after(redial, b.pump)
	}
}

func (b *bundle) shakeHands(far *daemon) bool {
	name := b.from.host.name
	if b.far != nil && b.far != far.bundles[name] {
		b.fail(b.far.from != far)
		return false
	}
	if old := far.bundles[name]; old != nil && old.far != nil && old.far != b {
		old.fail(old.far.from != b.from)
	}
	b.far = far.bundle(name)
	b.far.far = b
	return true
}

func (b *bundle) fail(restarted bool) {
	d := b.from
	delete(d.bundles, b.to.name)
	if d.running() {
		d.world.log("%s finds %s down, restarted %v", d.host.name, b.to.name, restarted)
		d.world.seen["down"]++
		d.Down(d.world.now, b.to.name, errors.New("out of reach"), restarted)
	}
	if b.far != nil {
		d.world.after(d.world.within(time.Second), func() { b.far.push(nil) })
	}
}

// checkNothingIsLeft holds once every rank has left.
func (w *world) checkNothingIsLeft() {
	for _, h := range w.hosts {
		d := h.daemon
		if d == nil {
			continue
		}
		if len(d.claimants)+len(d.registries)+len(d.watchers)+len(d.timers) > 0 {
			w.violate("%s keeps %d claimants, %d registries, %d timers and watches %v", h.name, len(d.claimants), len(d.registries), len(d.timers), d.watchers)
		}
		if slices.ContainsFunc(inOrder(d.groups), func(g *group) bool { return g.state != Ended }) {
			w.violate("%s keeps a group that has not ended", h.name)
		}
		d.awaited.Range(func(node, _ any) bool {
			w.violate("%s still waits for %s", h.name, node)
			return false
		})
	}
}
