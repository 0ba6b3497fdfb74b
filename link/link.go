package link

import (
	"cmp"
	"errors"
	"io"
	"sync"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/stripe"
)

// Role is what a link carries.
type Role string

// A data link carries chunks one way, so their sender alone chooses how many it uses.
const (
	Control  Role = "control"
	Outgoing Role = "out"
	Incoming Role = "in"
)

// link is one connection in a bundle. The peer's lock guards it, but for conn, lease, and what writing guards.
type link struct {
	bundle     *bundle
	conn       conn
	role       Role
	tag        int
	generation uint64
	plaintext  bool
	transport  Transport
	kind       Kind
	relay      string
	rtt        time.Duration
	proxied    bool            // its socket ends before the peer
	path       *path           // nil if the peer dialled
	lane       *stripe.Lane    // for Outgoing
	receipts   stripe.Receipts // for Incoming

	lease lease
	wake  chan struct{}
	heard time.Time
	ended bool

	// A control link is written by its goroutine, or by Endpoint.Flush.
	writing sync.Mutex // guards batch, riding and the conn's writing half
	batch   []byte
	riding  []heldReceipt

	sent, received counters // as on the wire
	saved          int64
}

type counters struct{ bytes, chunks int64 }

func (c *counters) add(bytes int) { c.bytes, c.chunks = c.bytes+int64(bytes), c.chunks+1 }

// Wake implements stripe.Carrier.
func (l *link) Wake() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// Evict implements stripe.Evictor.
func (l *link) Evict() { l.lease.revoke() }

// roleOf returns what the link with a tag carries, seen from this end. Who dialled it does not matter.
func (b *bundle) roleOf(tag int) Role {
	switch {
	case tag == controlTag:
		return Control
	case tag%2 == b.side():
		return Outgoing
	}
	return Incoming
}

// attach places a link whose handshake is done, by its tag alone. p is nil if the peer dialled.
func (b *bundle) attach(c conn, h hello, p *path) {
	b.generation = max(b.generation, h.generation)
	rival := b.links[h.tag]
	if b.ended || rival != nil && rival.generation >= h.generation {
		c.Close()
		return
	}
	if rival != nil {
		b.detach(rival, nil)
	}

	now, info := awake.Now(), c.describe()
	l := &link{
		bundle: b, conn: c, role: b.roleOf(h.tag), tag: h.tag, generation: h.generation, plaintext: h.plaintext,
		transport: info.transport, rtt: info.minRTT, path: p, heard: now, wake: make(chan struct{}, 1),
		kind: kindOf(h.reverse, h.relay), relay: h.relay, proxied: info.proxied,
	}
	if p != nil {
		l.rtt = p.rtt
	}
	b.links[l.tag] = l
	b.shareRoundTrip(l)
	if p == nil && l.kind == Relayed {
		b.peer.adoptRelay(l.relay, l.rtt)
	}

	switch l.role {
	case Control:
		b.controlLink, b.controlSince = l, now
		b.control.Rewind()
		b.rewindReceipts(now)
		l.Wake()
		l.run(l.writeControl, l.readControl)
	case Outgoing:
		l.lane = b.scheduler.AddLane(now, l, l.rtt, b.lanesOn(p))
		l.lane.Observe = l.trace
		l.run(l.writeChunks, l.readReceipts)
	case Incoming:
		b.incoming++
		b.endpoint.incoming.Add(1)
		l.run(l.readChunks)
	}
	b.touch(now)
}

// way is what links have in common that take about the same time, whichever end dialled them.
type way struct {
	kind  Kind
	relay string
}

// shareRoundTrip gives each proxied link the least round trip seen on its way. Its own is one sample, and too high under load.
func (b *bundle) shareRoundTrip(added *link) {
	w := way{added.kind, added.relay}
	least := min(cmp.Or(b.leastRTT[w], added.rtt), added.rtt)
	b.leastRTT[w] = least
	for _, l := range b.links {
		if l.proxied && (way{l.kind, l.relay}) == w {
			l.rtt = least
		}
	}
}

// lanesOn returns the scheduler's view of a path. The links that the peer dialled count as one.
func (b *bundle) lanesOn(p *path) *stripe.Path {
	if p == nil {
		return &b.paths.accepted
	}
	return &p.lanes
}

// run starts the link's goroutines. The first to fail ends the link.
func (l *link) run(loops ...func() error) {
	b := l.bundle
	for _, loop := range loops {
		b.endpoint.workers.Go(func() {
			err := loop()
			if errors.Is(err, io.EOF) {
				err = nil // the peer closed it, between frames
			}

			b.peer.mu.Lock()
			defer b.peer.mu.Unlock()
			b.detach(l, err)
			b.tickWithin(awake.Now(), chunkTick)
		})
	}
}

// detach closes a link, for a cause or, if that is nil, by choice. It needs the peer's lock.
func (b *bundle) detach(l *link, cause error) {
	if l.ended {
		return
	}
	now, e := awake.Now(), b.endpoint
	l.ended = true
	delete(b.links, l.tag)
	l.Evict()
	l.conn.Close()
	l.Wake()
	switch l.role {
	case Control:
		b.controlLink = nil
	case Outgoing:
		b.scheduler.RemoveLane(now, l.lane)
	case Incoming:
		b.incoming--
		e.incoming.Add(-1)
	}
	if cause != nil {
		b.trouble = cause
		level := e.config.Log.Debug
		if errors.Is(cause, errCorrupt) || errors.Is(cause, errSilent) {
			level = e.warnings.Warn
		}
		level("link lost", "peer", b.peer.name, "tag", l.tag, "cause", cause)
	}
}

// hear applies, under the peer's lock, something that has come on the link. It returns io.EOF if the link has ended.
func (l *link) hear(apply func(now time.Time) error) error {
	l.bundle.peer.mu.Lock()
	defer l.bundle.peer.mu.Unlock()
	if l.ended {
		return io.EOF
	}
	l.heard = awake.Now()
	return apply(l.heard)
}
