package simulation

import (
	"bytes"
	"crypto/subtle"
	"slices"
	"time"

	"p2pd/internal/stripe"
)

// bundle is one end of the links between two nodes: the real decisions, with fake wires.
type bundle struct {
	world     *world
	node      *node
	far       *bundle
	control   stripe.Control
	wire      *controlWire
	scheduler stripe.Scheduler
	landing   stripe.Landing
	links     []*dataLink
	paths     [2]stripe.Path
	ticking   bool
}

type controlWire struct {
	pipe
	lossy, lost bool
}

func connect(a, b *node) {
	ab := &bundle{world: a.world, node: a}
	ab.far = ab
	if a != b {
		ab.far = &bundle{world: a.world, node: b, far: ab}
	}
	a.bundles[b.name], b.bundles[a.name] = ab, ab.far
	for _, end := range slices.Compact([]*bundle{ab, ab.far}) {
		end.newControlWire()
		for range 1 + a.world.IntN(4) {
			end.dial()
		}
	}
}

func (b *bundle) newControlWire() {
	b.wire = &controlWire{pipe: pipe{world: b.world, jitter: time.Microsecond + b.world.within(3*time.Millisecond)}}
}

// breakControl loses some tail of what is on the wire. The rest arrives late, among the replays.
func (b *bundle) breakControl() {
	b.wire.lossy = true
	b.newControlWire()
	b.control.Rewind()
	for _, l := range b.far.links {
		l.receipts.Rewind()
	}
	b.writeControl()
}

func (b *bundle) send(service byte, msg []byte) {
	b.world.must(b.control.Send(b.world.now, append([]byte{service}, msg...)))
	b.writeControl()
}

func (b *bundle) writeControl() {
	w, wire := b.world, b.wire
	for {
		segment, needed := b.control.Next()
		receipts := b.takeReceipts()
		if !needed && len(receipts) == 0 {
			return
		}
		wire.carry(0, func() {
			if wire.lost = wire.lost || wire.lossy && w.oneIn(2); wire.lost {
				w.seen["lost control frame"]++
				return
			}
			for _, r := range receipts {
				w.seen["held receipt"]++
				r.link.answered(r.Receipt)
			}
			msg, err := b.far.control.Receive(w.now, segment)
			if w.must(err); len(msg) > 0 {
				b.far.node.deliver(b.node.name, msg)
			} else if segment.Seq != 0 {
				w.seen["replayed control frame"]++
			}
			b.far.writeControl()
		})
	}
}

type heldReceipt struct {
	link *dataLink
	stripe.Receipt
}

func (b *bundle) takeReceipts() (held []heldReceipt) {
	for _, l := range b.far.links {
		r, owed := l.receipts.Take(b.world.now)
		if owed {
			held = append(held, heldReceipt{l, r})
		}
	}
	return held
}

func (b *bundle) tick() {
	if b.ticking {
		return
	}
	b.ticking = true
	b.world.after(10*time.Millisecond, func() {
		b.ticking = false
		if b.scheduler.Tick(b.world.now); b.scheduler.Len() > 0 {
			b.tick()
		}
	})
}

// lease is what package link has at each end of a link.
type lease struct {
	world   *world
	revoked bool
}

func (l *lease) Evict() { l.revoked = !l.world.ignoreEvictions }

// dataLink moves each chunk in two halves, so that anything can happen between them.
type dataLink struct {
	lease         // the writer's
	reader        lease
	bundle        *bundle
	lane          *stripe.Lane
	receipts      stripe.Receipts // the reader's
	forward, back pipe
	perKiB        time.Duration
	busy, closed  bool
	cut           bool // nothing more reaches the reader
}

func (b *bundle) dial() {
	w := b.world
	latency := time.Microsecond + w.within(2*time.Millisecond)
	l := &dataLink{lease: lease{world: w}, reader: lease{world: w}, bundle: b, perKiB: time.Microsecond << w.IntN(7)}
	l.forward, l.back = pipe{world: w, jitter: latency}, pipe{world: w, jitter: latency}
	b.links = append(b.links, l)
	l.lane = b.scheduler.AddLane(w.now, l, latency, &b.paths[w.IntN(len(b.paths))])
}

func (l *dataLink) stall() {
	l.forward.carry(l.world.within(2*time.Second), func() {})
}

func (l *dataLink) reset() {
	b := l.bundle
	l.closed = true
	b.links = slices.DeleteFunc(b.links, func(other *dataLink) bool { return other == l })
	b.scheduler.RemoveLane(l.world.now, l.lane)
	l.world.after(l.world.within(200*time.Millisecond), b.dial)
}

func (l *dataLink) Wake() {
	if !l.busy {
		l.busy = true
		l.world.after(0, l.write)
	}
}

func (l *dataLink) write() {
	w := l.world
	if l.closed {
		return
	}
	attempt, ok := l.bundle.scheduler.Next(w.now, l.lane)
	if l.busy = ok; !ok {
		return
	}
	if attempt.Number > 1 {
		w.seen["resent chunk"]++
	}
	l.revoked = false
	half, whole := len(attempt.Data)/2, true
	take := func(from, to int) []byte {
		if whole = whole && !l.revoked; !whole {
			return make([]byte, to-from)
		}
		w.touch(attempt.Data[from:to])
		part := bytes.Clone(attempt.Data[from:to])
		if attempt.Base != nil {
			w.touch(attempt.Base[from:to])
			subtle.XORBytes(part, part, attempt.Base[from:to])
		}
		return part
	}
	duration := l.perKiB * time.Duration(1+half>>10)
	var memory []byte
	var begun, wanted bool
	first := take(0, half)
	l.forward.carry(duration, func() {
		if l.cut = l.cut || l.closed && w.oneIn(2); l.cut {
			return
		}
		var err error
		far := l.bundle.far
		if !far.landing.Expects(attempt.Key) {
			wanted = far.node.flows.Arriving(l.bundle.node.name, attempt.Key, len(attempt.Data))
			w.seen["chunk ahead of its memory"]++
		}
		wanted = wanted && !far.landing.Expects(attempt.Key)
		l.reader.revoked, begun = false, true
		memory, err = far.landing.Begin(&l.reader, attempt.Key, attempt.Number, len(attempt.Data))
		w.must(err)
		l.land(memory, 0, first)
	})
	w.after(duration+w.within(duration), func() {
		second := take(half, len(attempt.Data))
		l.forward.carry(duration, func() {
			if l.cut = l.cut || l.closed && w.oneIn(2); begun {
				l.finish(attempt, !l.cut && l.land(memory, half, second) && whole, wanted)
			}
		})
		l.write()
	})
}

func (l *dataLink) land(memory []byte, at int, part []byte) bool {
	if memory != nil && l.reader.revoked {
		l.world.seen["late half-chunk"]++
	}
	if memory == nil || l.reader.revoked {
		return false
	}
	l.world.touch(memory)
	copy(memory[at:], part)
	return true
}

func (l *dataLink) finish(attempt stripe.Attempt, intact, refused bool) {
	w, b := l.world, l.bundle
	landed, settled := b.far.landing.End(&l.reader, attempt.Key, intact)
	outcome := stripe.Missed
	switch {
	case refused:
		outcome = stripe.Refused
	case settled:
		outcome = stripe.Settled
	}

	receipt, atOnce := l.receipts.Add(w.now, outcome, attempt.Prompt, attempt.Answered)
	if atOnce {
		l.back.carry(0, func() { l.answered(receipt) })
	} else {
		w.after(stripe.HoldTime, b.far.writeControl)
	}
	if landed {
		b.far.node.flows.Landed(b.node.name, attempt.Key)
	}
}

// answered takes a receipt at the sending end.
func (l *dataLink) answered(receipt stripe.Receipt) {
	w, b := l.world, l.bundle
	if l.closed {
		return
	}
	results, err := b.scheduler.Answer(w.now, l.lane, receipt, nil)
	w.must(err)
	for _, r := range results {
		if r.Outcome == stripe.Refused {
			w.seen["refused chunk"]++
			b.node.flows.Refused(b.far.node.name, r.Key)
		} else {
			b.node.flows.Sent(b.far.node.name, r.Key)
		}
	}
}

type flowNetwork struct{ *node }

func (n flowNetwork) Send(to string, msg []byte) { n.bundles[to].send(msg[0], msg[1:]) }
func (flowNetwork) Flush(string)                 {}
func (n flowNetwork) InFlight(string) int64      { return n.world.flowLimits.MinWindow * n.world.Int64N(4) }
func (n flowNetwork) BandwidthDelay(string) int64 {
	return n.world.flowLimits.MinWindow * n.world.Int64N(4)
}
func (n flowNetwork) Recall(to string, key stripe.Key)         { n.bundles[to].scheduler.Recall(key) }
func (n flowNetwork) Expect(to string, k stripe.Key, m []byte) { n.bundles[to].landing.Expect(k, m) }
func (n flowNetwork) Revoke(to string, key stripe.Key)         { n.bundles[to].landing.Revoke(key) }
func (n flowNetwork) Width(to string) int                      { return len(n.bundles[to].links) }
func (flowNetwork) Backlog(string) int                         { return 0 }
func (flowNetwork) Unreachable(string) error                   { return nil }

func (n flowNetwork) Window(to string, size int64) int64 {
	return n.bundles[to].scheduler.Window(n.Width(to), size)
}

func (n flowNetwork) Put(to string, c stripe.Chunk) {
	n.world.noteCrossing(n.name, to, c.Data)
	n.bundles[to].scheduler.Put(n.world.now, c)
	n.bundles[to].tick()
}
