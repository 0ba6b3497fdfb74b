package link

import (
	"errors"
	"io"
	"sync"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/stripe"
)

// Role is what a link carries.
type Role string

// A node sends chunks only on data links that it dialled, so it alone chooses their number, paths and congestion control.
const (
	Control  Role = "control"
	Outgoing Role = "out"
	Incoming Role = "in"
)

// link is one connection in a bundle. Endpoint.mu guards it, but for conn, lease and batch.
type link struct {
	bundle     *bundle
	conn       conn
	role       Role
	tag        int
	generation uint64
	plaintext  bool
	transport  Transport
	rtt        time.Duration
	path       *path        // nil if the peer dialled
	lane       *stripe.Lane // for Outgoing

	lease lease
	wake  chan struct{}
	heard time.Time
	ended bool

	// A control link is written by its goroutine, or by Endpoint.Flush.
	writing sync.Mutex // guards batch, and the conn's writing half
	batch   []byte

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

// attach places a link whose handshake is done, by its tag alone. It needs Endpoint.mu.
func (b *bundle) attach(c conn, h hello, p *path) {
	now, e := awake.Now(), b.endpoint
	b.generation = max(b.generation, h.generation)
	rival := b.links[h.tag]
	if b.ended || rival != nil && rival.generation >= h.generation {
		c.Close()
		return
	}
	if rival != nil {
		b.detach(rival, nil)
	}
	if h.plaintext {
		c = plaintext(c)
	}
	_ = c.SetDeadline(time.Time{}) // a conn that refuses is closed, which its reader will find
	l := &link{bundle: b, conn: c, tag: h.tag, generation: h.generation, plaintext: h.plaintext, path: p, heard: now}
	info := c.describe()
	l.wake, l.transport, l.rtt = make(chan struct{}, 1), info.transport, info.minRTT
	b.links[l.tag] = l
	switch {
	case l.tag == controlTag:
		l.role, b.controlLink, b.controlSince = Control, l, now
		b.control.Rewind()
		l.Wake()
		l.run(l.writeControl, l.readControl)
	case p != nil:
		l.role, l.lane = Outgoing, b.scheduler.AddLane(now, l, p.rtt)
		l.lane.Observe = l.trace
		l.run(l.writeChunks, l.readReceipts)
	default:
		l.role = Incoming
		b.incoming++
		e.incoming++
		l.run(l.readChunks)
	}
	b.touch(now)
}

// run starts the link's goroutines. The first to fail ends the link.
func (l *link) run(loops ...func() error) {
	e := l.bundle.endpoint
	for _, loop := range loops {
		e.workers.Go(func() {
			err := loop()
			e.mu.Lock()
			defer e.mu.Unlock()
			if errors.Is(err, io.EOF) {
				err = nil // the peer closed it, between frames
			}
			l.bundle.detach(l, err)
		})
	}
}

// detach closes a link, for a cause or, if that is nil, by choice. It needs Endpoint.mu.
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
		e.incoming--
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

// report applies an event to the bundle under the lock, and then lets it call the handler, in order with all other events.
// It does neither for a link that has ended.
func (l *link) report(apply func(now time.Time) error, tell func(Handler)) error {
	e := l.bundle.endpoint
	e.deliver.Lock()
	defer e.deliver.Unlock()
	e.mu.Lock()
	err := io.EOF
	if !l.ended {
		l.heard = awake.Now()
		err = apply(l.heard)
	}
	e.mu.Unlock()
	if err == nil {
		tell(e.handler)
	}
	return err
}
