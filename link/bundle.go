package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"p2pd/internal/stripe"
)

// bundle is all the links to one peer, and the state that outlives each of them. The peer's lock guards it.
type bundle struct {
	endpoint *Endpoint
	peer     *peer
	ctx      context.Context // ends with the bundle
	cancel   context.CancelFunc
	timer    *time.Timer
	tickDue  time.Time // zero while the timer is not set

	id, theirs       uint64 // each end's name for the bundle; theirs is 0 until the first link
	theirIncarnation uint64
	theirAddresses   []netip.AddrPort // in their last hello
	generation       uint64           // the highest seen on any link
	links            map[int]*link
	paths            paths
	leastRTT         map[way]time.Duration
	strandedSince    time.Time // since when it has wanted relays; zero if it does not

	control        stripe.Control
	controlLink    *link
	controlSince   time.Time // when the control link was last opened or dialled
	redialBackoff  time.Duration
	dialingControl bool
	overtaking     stripe.Overtaking
	watched        bool
	ackNow         bool      // the next Flush writes a segment, even with no message
	holdingSince   time.Time // since when some receipt has been held; zero if none is

	scheduler    stripe.Scheduler
	landing      stripe.Landing
	collisions   stripe.Collisions
	growth       stripe.Growth
	compression  stripe.Compression
	pace         stripe.Pace
	lastWriter   *link // the last to be given a chunk, until a tick has sampled it
	peerStrained bool  // its last receipt asked for no compression
	sending      bool  // it wants data links
	sendingSince time.Time
	demand       int // the most chunks that it has had at once since then
	lastPut      time.Time
	bulkProgress time.Time
	bulkStalled  time.Time // the last tick at which chunks were stuck
	dialingTags  map[int]bool
	incoming     int
	opening      opening
	ahead        int // its share of maxOpenedAhead
	openedAt     time.Time
	// receiptsInDoubt says that some lane is overdue. Its receipts may be lost with a control link that nothing else is testing.
	receiptsInDoubt bool

	used    time.Time // any traffic
	trouble error     // why the last link broke
	doomed  error     // why the next tick must fail the bundle
	ended   bool
}

// bundleFor needs the peer's lock, as do the methods of a bundle unless they take it themselves.
func (e *Endpoint) bundleFor(p *peer) *bundle {
	if p.bundle == nil {
		b := &bundle{
			endpoint: e, peer: p, id: e.lastBundle.Add(1), timer: time.NewTimer(quietTick),
			links: map[int]*link{}, dialingTags: map[int]bool{}, leastRTT: map[way]time.Duration{},
		}
		b.ctx, b.cancel = context.WithCancel(e.ctx)
		p.bundle = b
		p.relays.choice.Renew()
		e.workers.Go(b.run)
	}
	return p.bundle
}

// awaitsAck reports whether the peer is in reach, and has not acknowledged some message.
func (b *bundle) awaitsAck() bool {
	_, waiting := b.control.Waiting()
	return waiting && b.controlLink != nil
}

func (b *bundle) dormant() bool {
	_, waiting := b.control.Waiting()
	return len(b.links) == 0 && !waiting && !b.needed() && !b.sending && b.opening == notOpened
}

func (b *bundle) needed() bool { return b.watched || b.scheduler.Len() > 0 || b.landing.Len() > 0 }

func (b *bundle) expired(now time.Time) error {
	grace := b.endpoint.config.Grace
	since, waiting := b.control.Waiting()
	if waiting && now.Sub(since) > grace {
		return fmt.Errorf("out of reach for %v: %w", grace, b.diagnosis())
	}
	if b.scheduler.Len() > 0 && now.Sub(b.bulkProgress) > grace {
		return fmt.Errorf("no data link has worked for %v: %w", grace, b.diagnosis())
	}
	return nil
}

func (b *bundle) diagnosis() error {
	if err := b.endpoint.config.admit(); err != nil {
		return fmt.Errorf("the daemon of node %q is %w", b.endpoint.config.Node, err)
	}
	for _, p := range b.paths.all {
		if hole := b.peer.blackHole(p.route); hole != "" {
			return fmt.Errorf("the path from %s to %v %s", p.nic, p.remote, hole)
		}
	}
	switch {
	case b.peer.relays.used && b.peer.relays.failure != nil:
		return b.peer.relays.failure
	case len(b.peer.addresses) == 0:
		return errors.New("its addresses are not known")
	case len(b.paths.all) == 0:
		return fmt.Errorf("no usable interface has a route to any of its addresses, %v", b.peer.addresses)
	}
	return cmp.Or(b.paths.diagnosis(), b.trouble, errors.New("it does not answer"))
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// fail ends the bundle and tells the handler.
func (b *bundle) fail(cause error) {
	p := b.peer
	p.ordering.Lock()
	defer p.ordering.Unlock()

	p.mu.Lock()
	first := !b.ended
	if first && b.theirs != 0 { // One that never reached the peer must not hide why the one before it failed.
		p.lastFailure = failure{b.id, fmt.Sprintf("%.*s", maxReason, cause)}
	}
	b.end()
	p.mu.Unlock()

	if first {
		b.endpoint.handler.Down(p.name, cause)
	}
}

// end closes every link, which lets go of all lent memory.
func (b *bundle) end() {
	if b.ended {
		return
	}
	b.ended, b.peer.bundle = true, nil
	b.cancel()
	b.setSending(false)
	b.endOpening()
	for _, l := range b.links {
		b.detach(l, nil)
	}
}
