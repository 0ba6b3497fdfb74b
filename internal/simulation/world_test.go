package simulation

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"time"

	"p2pd/chunk"
	"p2pd/internal/collective"
	"p2pd/internal/flow"
	"p2pd/internal/trace"
	"p2pd/internal/transfer"
	"p2pd/rendezvous"
)

// world is one seed's universe. Everything in it happens in events, one at a time.
type world struct {
	*rand.Rand
	now    time.Time
	events events
	posted int

	nodes      []*node
	clients    []*client
	weights    weights
	limits     chunk.Limits
	flowLimits flow.Limits
	geography

	// ignoreEvictions plants a bug: links keep touching memory that was taken back.
	ignoreEvictions bool
	seen            map[string]int // what the run came across
	violation       error
}

type event struct {
	at    time.Time
	order int
	act   func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e events) Less(i, j int) bool {
	return e[i].at.Before(e[j].at) || e[i].at.Equal(e[j].at) && e[i].order < e[j].order
}
func (e *events) Push(v any) { *e = append(*e, v.(event)) }
func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

func (w *world) after(d time.Duration, act func()) {
	w.posted++
	heap.Push(&w.events, event{w.now.Add(d), w.posted, act})
}

// Go and After are the collectives' runtime.
func (w *world) Go(work func())                      { w.after(w.within(time.Millisecond), work) }
func (w *world) After(delay time.Duration, f func()) { w.after(delay, f) }

func (w *world) within(d time.Duration) time.Duration { return time.Duration(w.Int64N(int64(d))) }
func (w *world) oneIn(n int) bool                     { return w.IntN(n) == 0 }

func (w *world) violate(format string, args ...any) {
	if w.violation == nil {
		w.violation = fmt.Errorf(format, args...)
	}
}

func (w *world) must(err error) {
	if err != nil {
		w.violate("the protocol was broken: %w", err)
	}
}

// settle runs until nothing more happens.
func (w *world) settle() {
	for limit := w.now.Add(time.Hour); len(w.events) > 0 && w.violation == nil; {
		next := heap.Pop(&w.events).(event)
		if w.now = next.at; w.now.After(limit) {
			w.violate("still busy after an hour")
		}
		next.act()
	}
}

// pipe delivers in order, after a random delay.
type pipe struct {
	world  *world
	jitter time.Duration
	free   time.Time
}

func (p *pipe) carry(busy time.Duration, act func()) {
	w := p.world
	if earliest := w.now.Add(w.within(p.jitter)); p.free.Before(earliest) {
		p.free = earliest
	}
	p.free = p.free.Add(busy)
	w.after(p.free.Sub(w.now), act)
}

// node is a daemon without its sockets.
type node struct {
	world       *world
	name        string
	flows       *flow.Layer
	engine      *transfer.Engine
	collectives *collective.Engine
	groups      *rendezvous.Groups
	bundles     map[string]*bundle
}

// forGroups is the first byte of the groups' messages, as flow.Service is of the flows'.
const forGroups = 2

func (w *world) addNodes(count int) {
	var members []rendezvous.Member
	for i := range count {
		n := &node{world: w, name: fmt.Sprint("n", i), bundles: map[string]*bundle{}}
		n.flows = flow.New(flowNetwork{n}, w.flowLimits, 0)
		n.engine = transfer.New(n.flows, w.limits)
		n.collectives = collective.New(n.flows, trace.Counting(), w, w.isNear)
		n.groups = rendezvous.NewGroups(w.now, rendezvous.GroupsConfig{Node: n.name, Site: w.drawSite(), Incarnation: 1, Grace: time.Minute}, groupNetwork{n})
		members = append(members, rendezvous.Member{Name: n.name})
		w.nodes = append(w.nodes, n)
	}
	for i, a := range w.nodes {
		a.groups.SetMembers(w.now, members, nil)
		for _, b := range w.nodes[i:] {
			connect(a, b)
		}
	}
}

func (n *node) deliver(from string, msg []byte) {
	if msg[0] == flow.Service {
		n.world.must(n.flows.Message(from, msg[1:]))
	} else {
		n.world.must(n.groups.Message(n.world.now, from, msg[1:]))
	}
}

type groupNetwork struct{ *node }

func (n groupNetwork) Send(to string, msg []byte) { n.bundles[to].send(forGroups, msg) }
func (groupNetwork) Watch(string, bool)           {}
func (groupNetwork) Open(string)                  {}
func (groupNetwork) Incarnation(string) uint64    { return 0 }
func (groupNetwork) Unreachable(string) error     { return nil }

func (n groupNetwork) Wake(at time.Time) {
	n.world.after(at.Sub(n.world.now), func() { n.groups.Tick(n.world.now) })
}
