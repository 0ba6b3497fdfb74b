package stream

// Two nodes on a network and a clock that the test steps, with real rings.

import (
	"bytes"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"p2pd/chunk"
	"p2pd/internal/flow"
	"p2pd/internal/stripe"
)

const (
	grace       = 30 * time.Second
	restartWait = 120 * time.Second
)

var errRestarted = errors.New("its daemon has restarted")

type world struct {
	t         testing.TB
	random    *rand.Rand
	nodes     []*node
	roundTrip time.Duration
	now       time.Duration
	timers    []*alarm
	runs      uint64
}

type alarm struct {
	due time.Duration
	f   func()
}

// node is a flow.Network and a Network, for the daemon that runs there now.
type node struct {
	*world
	name    string
	other   *node
	flows   *flow.Layer // nil while no daemon runs
	engine  *Engine
	silent  bool
	watched bool
	clients []*client
	onOpen  func()

	messages [][]byte
	chunks   map[stripe.Key][]byte
	expected map[stripe.Key][]byte
	copies   []stripe.Chunk // of chunks that have landed, to arrive again
}

func newWorld(t testing.TB, seed uint64, names ...string) *world {
	w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0))}
	names = append(names, "a", "b")
	a, b := &node{world: w, name: names[0]}, &node{world: w, name: names[1]}
	a.other, b.other, w.nodes = b, a, []*node{a, b}
	a.boot()
	b.boot()
	t.Cleanup(func() {
		a.kill()
		b.kill()
	})
	return w
}

func (n *node) boot() {
	n.runs++
	n.flows, n.silent = flow.New(n, flow.DefaultLimits, n.runs<<32), false
	n.forgetLinks()
	n.engine = New(Config{
		Flows: n.flows, Network: n, Chunks: chunk.Limits{Min: 128 << 10, Max: 1 << 20}, Grace: grace, RestartWait: restartWait,
		After: func(delay time.Duration, f func()) func() {
			a := &alarm{n.now + delay, f}
			n.timers = append(n.timers, a)
			return func() { a.f = func() {} }
		},
	})
}

func (n *node) forgetLinks() {
	n.messages, n.copies, n.watched = nil, nil, false
	n.chunks, n.expected = map[stripe.Key][]byte{}, map[stripe.Key][]byte{}
}

// kill tears the chunks that were arriving.
func (n *node) kill() {
	if n.flows == nil {
		return
	}
	for _, memory := range n.expected {
		clear(memory[:len(memory)/2])
	}
	n.silent = true
	for _, c := range n.clients {
		c.lose()
	}
	n.engine.Close()
	n.flows = nil
	n.forgetLinks()
}

// stop is SIGTERM.
func (n *node) stop() {
	n.engine.Pause()
	n.silent = true
	for len(n.messages) > 0 && n.other.flows != nil {
		n.deliverMessage()
	}
	n.kill()
}

// restart leaves it to the test when each client returns.
func (n *node) restart() {
	n.boot()
	n.other.lose(errRestarted)
}

func (n *node) lose(cause error) {
	if n.flows != nil {
		n.forgetLinks()
		n.flows.Down(n.other.name, cause)
	}
}

func (n *node) Send(_ string, msg []byte) {
	if !n.silent {
		n.messages = append(n.messages, bytes.Clone(msg))
	}
}

func (n *node) Open(string) {
	if n.onOpen != nil {
		n.onOpen()
	}
}

func (n *node) Put(_ string, c stripe.Chunk)                   { n.chunks[c.Key] = c.Data }
func (n *node) Recall(_ string, key stripe.Key)                { delete(n.chunks, key) }
func (n *node) Expect(_ string, key stripe.Key, memory []byte) { n.expected[key] = memory }
func (n *node) Revoke(_ string, key stripe.Key)                { delete(n.expected, key) }
func (n *node) Watch(_ string, on bool)                        { n.watched = on }
func (n *node) Nodes() []string                                { return []string{n.name, n.other.name} }
func (n *node) RoundTrip(string) time.Duration                 { return n.roundTrip }
func (*node) Restarted(cause error) bool                       { return errors.Is(cause, errRestarted) }
func (*node) Flush(string)                                     {}
func (*node) Width(string) int                                 { return 8 }
func (*node) Window(string, int64) int64                       { return 0 }
func (*node) InFlight(string) int64                            { return 0 }
func (*node) BandwidthDelay(string) int64                      { return 0 }
func (*node) Backlog(string) int                               { return 0 }
func (*node) Unreachable(string) error                         { return nil }

func (n *node) deliverMessage() {
	msg := n.messages[0]
	n.messages = n.messages[1:]
	if err := n.other.flows.Message(n.name, msg[1:]); err != nil {
		n.t.Fatal(err)
	}
}

// deliverChunk takes any. Now and then its receipt is late, so that it goes again, or a copy stays under way.
func (n *node) deliverChunk() {
	keys := slices.SortedFunc(maps.Keys(n.chunks), func(a, b stripe.Key) int { return int(a.Flow-b.Flow)<<32 + int(a.Index-b.Index) })
	key := keys[n.random.IntN(len(keys))]
	data := n.chunks[key]
	if n.random.IntN(8) == 0 {
		n.copies = append(n.copies, stripe.Chunk{Key: key, Data: bytes.Clone(data)})
	}
	if n.other.arrive(key, data) && n.random.IntN(8) > 0 {
		delete(n.chunks, key)
		n.flows.Sent(n.other.name, key)
	}
}

func (n *node) arrive(key stripe.Key, data []byte) (settled bool) {
	if n.expected[key] == nil && n.flows.Arriving(n.other.name, key, len(data)) {
		n.t.Fatalf("chunk %v was refused", key)
	}
	memory := n.expected[key]
	if memory == nil {
		return true
	}
	if n.random.IntN(8) == 0 { // its link breaks midway
		clear(memory[:len(memory)/2])
		return false
	}
	copy(memory, data)
	delete(n.expected, key)
	n.flows.Landed(n.other.name, key)
	return true
}

// carry moves one thing from this node, and reports whether there was any.
func (n *node) carry() bool {
	var moves []func()
	if len(n.messages) > 0 {
		moves = append(moves, n.deliverMessage)
	}
	if len(n.chunks) > 0 {
		moves = append(moves, n.deliverChunk)
	}
	if len(moves) == 0 || n.flows == nil || n.other.flows == nil {
		return false
	}
	if len(n.copies) > 0 && n.random.IntN(16) == 0 {
		n.other.arrive(n.copies[0].Key, n.copies[0].Data)
		n.copies = n.copies[1:]
	}
	moves[n.random.IntN(len(moves))]()
	return true
}

// settle runs the network and the clients' answers until nothing is left to do.
func (w *world) settle() {
	for busy := true; busy; {
		busy = false
		for _, n := range w.nodes {
			busy = n.carry() || busy
			for _, c := range n.clients {
				busy = c.attachIfMet() || busy
			}
		}
	}
}

// advance moves the clock, and calls between after each timer.
func (w *world) advance(by time.Duration, between func()) {
	end := w.now + by
	for len(w.timers) > 0 {
		slices.SortStableFunc(w.timers, func(a, b *alarm) int { return int(a.due - b.due) })
		next := w.timers[0]
		if next.due > end {
			break
		}
		w.timers, w.now = w.timers[1:], next.due
		next.f()
		between()
	}
	w.now = end
}

func (w *world) wait(d time.Duration) {
	w.settle()
	w.advance(d, w.settle)
}

func (w *world) mustBeEmpty() {
	w.t.Helper()
	for _, n := range w.nodes {
		e := n.engine
		left := len(e.ends) + len(e.receivers) + len(e.watchers) + n.flows.Open() + len(n.chunks) + len(n.expected)
		if left > 0 || n.watched {
			w.t.Errorf("node %s keeps %d ends, %d flows and %d chunks; watched: %v", n.name, len(e.ends), n.flows.Open(), len(n.chunks), n.watched)
		}
	}
}
