package elastic

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"p2pd/internal/proto"
)

var origin = time.Unix(1e9, 0)

// world is some nodes, their daemons and the network between them, on a fake clock.
type world struct {
	random  *rand.Rand
	elapsed time.Duration
	events  events
	posted  int

	nodes   []*node
	workers []*worker
	// A message takes delay and up to jitter more. One in lossOdds is lost, unless that is 0.
	delay, jitter time.Duration
	lossOdds      int
	// holds says that a cut keeps messages until it heals, as TCP does, and does not lose them.
	holds    bool
	messages int

	// trap springs on the daemon that next sends a message of one kind.
	trap struct {
		kind   byte
		spring func(*node)
	}

	history history
	// lastFault is when the network or a daemon was last anything but whole.
	lastFault time.Duration
	bug       bug
	failure   string
	story     func(format string, args ...any)
}

type event struct {
	at    time.Duration
	order int
	run   func()
}

type events []*event

func (q events) Len() int      { return len(q) }
func (q events) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *events) Push(e any)   { *q = append(*q, e.(*event)) }

func (q events) Less(i, j int) bool {
	return q[i].at < q[j].at || (q[i].at == q[j].at && q[i].order < q[j].order)
}

func (q *events) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}

func newWorld(seed uint64, nodes int) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), delay: time.Millisecond, history: history{}, lastFault: -1}
	for i := range nodes {
		w.nodes = append(w.nodes, &node{world: w, index: i, name: fmt.Sprint("n", i), paths: make([]path, nodes)})
	}
	for _, n := range w.nodes {
		n.start()
	}
	w.lastFault = -1
	return w
}

func (w *world) now() time.Time { return origin.Add(w.elapsed) }

func (w *world) after(delay time.Duration, run func()) {
	w.posted++
	heap.Push(&w.events, &event{w.elapsed + max(delay, 0), w.posted, run})
}

func (w *world) upTo(most time.Duration) time.Duration {
	return time.Duration(w.random.Int64N(int64(most) + 1))
}

func (w *world) oneIn(n int) bool { return n > 0 && w.random.IntN(n) == 0 }

func (w *world) fail(format string, args ...any) {
	if w.failure == "" {
		w.failure = fmt.Sprintf("at %v: ", w.elapsed) + fmt.Sprintf(format, args...)
	}
}

func (w *world) tell(format string, args ...any) {
	if w.story != nil {
		w.story("%v: "+format, append([]any{w.elapsed}, args...)...)
	}
}

// await runs until a condition holds, and reports false if a promise is broken or the limit passes first.
func (w *world) await(limit time.Duration, done func() bool) bool {
	end := w.elapsed + limit
	for w.failure == "" && !done() {
		if len(w.events) == 0 || w.events[0].at > end {
			w.elapsed = end
			return false
		}
		e := heap.Pop(&w.events).(*event)
		w.elapsed = e.at
		e.run()
	}
	return w.failure == ""
}

func (w *world) run(length time.Duration) { w.await(length, func() bool { return false }) }

// path is the way from one node to another.
type path struct {
	cut  bool
	free time.Duration // when the last message on it arrives
	held []func()
}

func (w *world) cutOneWay(from, to *node) {
	w.tell("%s cannot send to %s", from.name, to.name)
	from.paths[to.index].cut = from != to
	w.lastFault = w.elapsed
}

func (w *world) cut(a, b *node) {
	w.cutOneWay(a, b)
	w.cutOneWay(b, a)
}

// split cuts some nodes off from the rest.
func (w *world) split(side ...*node) {
	for _, a := range side {
		for _, b := range w.nodes {
			if !slices.Contains(side, b) {
				w.cut(a, b)
			}
		}
	}
}

func (w *world) heal() {
	w.tell("the network heals")
	for _, n := range w.nodes {
		for i := range n.paths {
			p := &n.paths[i]
			if p.cut {
				w.lastFault = w.elapsed
			}
			for _, deliver := range p.held {
				w.after(0, deliver)
			}
			p.cut, p.held = false, nil
		}
	}
}

func canTalk(a, b *node) bool {
	return a.daemon != nil && b.daemon != nil && !a.paths[b.index].cut && !b.paths[a.index].cut
}

func (w *world) isWhole() bool { return isClique(w.nodes) }

// gossip has every daemon lose sight of the others, and then find those that it can talk to.
func (w *world) gossip() {
	for _, n := range w.nodes {
		if n.daemon != nil {
			n.daemon.engine.SetNodes(w.now(), nil, true)
			n.daemon.engine.SetNodes(w.now(), w.names(func(other *node) bool { return canTalk(n, other) }), true)
		}
	}
}

func (w *world) names(which func(*node) bool) (names []string) {
	for _, n := range w.nodes {
		if which(n) {
			names = append(names, n.name)
		}
	}
	return names
}

func (w *world) node(name string) *node {
	return w.nodes[slices.IndexFunc(w.nodes, func(n *node) bool { return n.name == name })]
}

type node struct {
	world   *world
	index   int
	name    string
	paths   []path
	daemon  *daemon // nil while it is down
	gone    bool    // for good
	changes []proto.ElasticStatus
}

// daemon is one run of a node's engine.
type daemon struct {
	*node
	engine *Engine
	wakes  int
	// fuse, if above 0, counts the messages, writes and answers until the daemon is killed in the middle of one.
	fuse     int
	downtime time.Duration
	dead     bool
}

func (n *node) start() {
	w := n.world
	if n.daemon != nil || n.gone {
		return
	}
	w.tell("%s starts", n.name)
	w.lastFault = w.elapsed
	d := &daemon{node: n}
	changed := func(s proto.ElasticStatus) { n.changes = append(n.changes, s) }
	d.engine = New(Config{Node: n.name, Network: d, Random: d.random, Changed: changed})
	d.engine.SetNodes(w.now(), w.names(func(*node) bool { return true }), true)
	n.daemon = d
	for _, k := range w.workers {
		if k.node == n {
			w.after(w.upTo(20*time.Millisecond), k.connect)
		}
	}
}

// kill ends the daemon, and starts another after a while.
func (n *node) kill(downtime time.Duration) {
	if n.daemon == nil {
		return
	}
	n.world.tell("%s's daemon is killed", n.name)
	n.world.lastFault = n.world.elapsed
	n.daemon.dead = true
	n.daemon = nil
	n.world.after(downtime, n.start)
}

// lose ends the node and all that runs on it.
func (n *node) lose() {
	n.gone = true
	n.kill(0)
	for _, k := range n.world.workers {
		if k.node == n {
			k.die()
		}
	}
}

// acts reports whether the daemon lives to do one more thing that others can see.
func (d *daemon) acts() bool {
	if d.fuse > 0 && !d.dead {
		d.fuse--
		if d.fuse == 0 {
			d.checkRosters()
			d.kill(d.downtime)
		}
	}
	return !d.dead
}

// call runs something in the engine, and then checks what that has come to believe.
func (d *daemon) call(f func(now time.Time)) {
	if d.dead {
		return
	}
	f(d.world.now())
	if d.world.bug.tamper != nil && !d.dead {
		d.world.bug.tamper(d)
	}
	if !d.dead {
		d.checkRosters()
	}
}

func (d *daemon) checkRosters() {
	for _, j := range d.engine.jobs {
		d.world.checkRoster(j.roster)
	}
}

func (d *daemon) random() uint64 {
	if d.world.bug.random != nil {
		return d.world.bug.random(d)
	}
	return d.world.random.Uint64()
}

func (d *daemon) Wake(at time.Time) {
	d.wakes++
	wake := d.wakes
	d.world.after(at.Sub(d.world.now()), func() {
		if wake == d.wakes {
			d.call(d.engine.Tick)
		}
	})
}

func (d *daemon) Send(name string, msg []byte) {
	w := d.world
	if name == d.name {
		w.fail("%s sends to itself", name)
	}
	if w.bug.send != nil {
		msg = w.bug.send(d, msg)
	}
	if !d.acts() {
		return
	}
	w.messages++
	w.checkVotes(d, msg)
	if w.oneIn(w.lossOdds) {
		return
	}
	if w.trap.kind == msg[0] {
		w.trap.kind = 0
		spring := w.trap.spring
		w.after(0, func() { spring(d.node) })
	}

	to := w.node(name)
	p := &d.paths[to.index]
	var deliver func()
	deliver = func() {
		switch {
		case p.cut && w.holds && !d.dead:
			p.held = append(p.held, deliver)
		case !p.cut && to.daemon != nil:
			to.daemon.receive(d.name, msg)
		}
	}
	p.free = max(p.free, w.elapsed+w.delay+w.upTo(w.jitter))
	w.after(p.free-w.elapsed, deliver)
}

func (d *daemon) receive(from string, msg []byte) {
	if d.world.story != nil {
		_, m, _ := parse(msg)
		d.world.tell("%s to %s: %T%+v", from, d.name, m, m)
	}
	d.call(func(now time.Time) {
		if err := d.engine.Message(now, from, msg); err != nil {
			d.world.fail("%s cannot read a message: %v", d.name, err)
		}
	})
}

// memory is a record that takes only as much room as has been written.
type memory [2][]byte

func (m *memory) ReadAt(p []byte, offset int64) (int, error) {
	clear(p)
	copy(p, m[offset/slotSize])
	return len(p), nil
}

func (m *memory) WriteAt(p []byte, offset int64) (int, error) {
	m.put(p, offset)
	return len(p), nil
}

func (m *memory) put(p []byte, offset int64) {
	slot := &m[offset/slotSize]
	n := copy(*slot, p)
	*slot = append(*slot, p[n:]...)
}
