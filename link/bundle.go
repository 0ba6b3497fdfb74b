package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/netif"
	"p2pd/internal/stripe"
)

const (
	// A bundle ticks fast while traffic is recent, slowly while it has links, and not at all otherwise.
	busyTick   = 10 * time.Millisecond
	busyLinger = 100 * time.Millisecond
	quietTick  = 500 * time.Millisecond

	heartbeatInterval = time.Second

	// A control link is doubted when an acknowledgement takes this long plus three round trips.
	// The allowance doubles with each replacement that does not help, up to maxControlPatience.
	controlPatience    = 150 * time.Millisecond
	maxControlPatience = 2 * time.Second
)

// bundle is all the links to one peer, and the state that outlives each of them. Endpoint.mu guards it.
type bundle struct {
	endpoint *Endpoint
	peer     *peer
	ctx      context.Context // ends with the bundle
	cancel   context.CancelFunc
	wake     chan struct{}

	id, theirs       uint64 // each end's name for the bundle; theirs is 0 until the first link
	theirIncarnation uint64
	generation       uint64 // the highest seen on any link
	links            map[int]*link
	paths            paths

	control        stripe.Control
	controlLink    *link
	controlSince   time.Time // when the control link was last opened or dialled
	patience       time.Duration
	dialingControl bool
	watched        bool

	scheduler    stripe.Scheduler
	landing      stripe.Landing
	growth       stripe.Growth
	squeeze      stripe.Squeeze
	peerStrained bool // its last receipt asked for no compression
	sending      bool // it wants data links
	sendingSince time.Time
	demand       int // the most chunks that it has had at once since then
	lastPut      time.Time
	bulkProgress time.Time
	dialingTags  map[int]bool
	incoming     int

	used    time.Time // any traffic
	touched time.Time // traffic other than heartbeats
	brisk   bool      // the ticker is on busyTick
	trouble error     // why the last link broke
	doomed  error     // why the next tick must fail the bundle
	ended   bool
}

// bundleFor needs e.mu.
func (e *Endpoint) bundleFor(p *peer) *bundle {
	if p.bundle == nil {
		e.lastBundle++
		b := &bundle{endpoint: e, peer: p, id: e.lastBundle, wake: make(chan struct{}, 1), links: map[int]*link{}, dialingTags: map[int]bool{}}
		b.ctx, b.cancel = context.WithCancel(e.ctx)
		p.bundle = b
		e.workers.Go(b.run)
	}
	return p.bundle
}

func (b *bundle) poke() {
	select {
	case b.wake <- struct{}{}:
	default:
	}
}

func (b *bundle) touch(now time.Time) {
	b.used, b.touched = now, now
	if !b.brisk {
		b.brisk = true
		b.poke()
	}
}

// run makes the bundle's timed decisions until it ends.
func (b *bundle) run() {
	timer := time.NewTimer(quietTick)
	defer timer.Stop()
	for {
		select {
		case <-b.ctx.Done():
			return
		case <-b.wake:
		case <-timer.C:
		}
		b.survey()
		b.measureHeadroom()
		next, err := b.tick()
		b.endpoint.Flush(b.peer.name)
		if err != nil {
			b.fail(err)
			return
		}
		if timer.Stop(); next > 0 {
			timer.Reset(next)
		}
	}
}

// survey refreshes the routes when they are due and could be needed. It asks the kernel outside the lock.
func (b *bundle) survey() {
	e := b.endpoint
	e.mu.Lock()
	_, waiting := b.control.Waiting()
	age := awake.Since(b.paths.surveyed)
	due := waiting && age > quietSurvey || (b.scheduler.Len() > 0 || len(b.paths.all) == 0 && waiting) && age > busySurvey
	if due {
		b.paths.surveyed = awake.Now()
	}
	remotes := b.peer.addresses
	e.mu.Unlock()
	if !due {
		return
	}
	addresses, err := e.interfaces.List()
	if err != nil {
		e.warnings.Warn("cannot look for paths", "peer", b.peer.name, "cause", err)
		return
	}
	routes := survey{addresses, e.config.Interfaces, netip.AddrPortFrom(e.config.Bind, e.Port()), e.config.Transports, netif.Source}.routes(remotes)
	if e.config.admit() != nil {
		return // routes may be missing only because no socket could be had to ask for them
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	b.paths.update(routes)
}

// tick returns when to tick again, or 0 to sleep until poked, or why the bundle has failed.
func (b *bundle) tick() (time.Duration, error) {
	b.endpoint.mu.Lock()
	defer b.endpoint.mu.Unlock()
	if b.ended {
		return 0, nil
	}
	now := awake.Now()
	if err := cmp.Or(b.doomed, b.expired(now)); err != nil {
		return 0, err
	}
	b.tendControl(now)
	b.tendData(now)
	b.checkStalledPaths(now)
	_, waiting := b.control.Waiting()
	b.brisk = now.Sub(b.touched) < busyLinger || b.scheduler.Len() > 0
	switch {
	case b.brisk:
		return busyTick, nil
	case waiting:
		return controlPatience, nil
	case b.dormant():
		return 0, nil
	}
	return quietTick, nil
}

func (b *bundle) dormant() bool {
	_, waiting := b.control.Waiting()
	return len(b.links) == 0 && !waiting && !b.needed() && !b.sending
}

func (b *bundle) needed() bool { return b.watched || b.scheduler.Len() > 0 || b.landing.Len() > 0 }

func (b *bundle) expired(now time.Time) error {
	grace := b.endpoint.config.Grace
	if since, waiting := b.control.Waiting(); waiting && now.Sub(since) > grace {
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
	case len(b.peer.addresses) == 0:
		return errors.New("its addresses are not known")
	case len(b.paths.all) == 0:
		return fmt.Errorf("no usable interface has a route to any of its addresses, %v", b.peer.addresses)
	}
	return cmp.Or(b.paths.diagnosis(), b.trouble, errors.New("it does not answer"))
}

// tendControl acknowledges, probes, and replaces or closes the control link.
func (b *bundle) tendControl(now time.Time) {
	since, waiting := b.control.Waiting()
	current := b.controlLink
	if current != nil && b.control.AckOwed() {
		current.Wake()
	}
	if !waiting {
		switch {
		case b.needed() && now.Sub(b.used) >= heartbeatInterval:
			b.used = now
			b.send(now, nil)
		case current != nil && now.Sub(b.used) > max(b.endpoint.config.Idle, 2*heartbeatInterval):
			b.detach(current, nil)
		}
		return
	}
	if since.After(b.controlSince) {
		b.patience = 0 // the last replacement helped
	}
	if b.dialingControl || len(b.paths.all) == 0 || now.Sub(b.controlSince) < b.patience {
		return
	}
	doubted := func(*path) bool { return false }
	if current != nil {
		waited := now.Sub(later(since, b.controlSince))
		if waited < controlPatience {
			return
		}
		// Replacing the link of a peer that is merely busy would only make it busier. It is done late, to learn whether it is frozen.
		info := current.conn.describe()
		if min(waited, info.unanswered) < controlPatience+3*info.minRTT && waited < silenceLimit+3*info.minRTT {
			return
		}
		doubted = func(p *path) bool { return p.local == info.local.Addr() || p.remote.Addr() == info.remote.Addr() }
	}
	b.controlSince, b.patience = now, min(max(2*b.patience, controlPatience), maxControlPatience)
	if b.watched && slices.ContainsFunc(b.paths.all, func(p *path) bool { return errors.Is(p.err, syscall.ECONNREFUSED) }) {
		b.patience = controlPatience // its host is up and its daemon may be back at any moment, with a job waiting
	}
	b.dialControl(b.paths.forControl(doubted))
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func (b *bundle) fail(cause error) {
	e := b.endpoint
	e.deliver.Lock()
	defer e.deliver.Unlock()
	e.mu.Lock()
	first := !b.ended
	if first {
		b.peer.lastFailure = failure{b.id, fmt.Sprintf("%.*s", maxReason, cause)}
	}
	b.end()
	e.mu.Unlock()
	if first {
		e.handler.Down(b.peer.name, cause)
	}
}

// end closes every link, which lets go of all lent memory. It needs Endpoint.mu.
func (b *bundle) end() {
	if b.ended {
		return
	}
	b.ended, b.peer.bundle = true, nil
	b.cancel()
	b.setSending(false)
	for _, l := range b.links {
		b.detach(l, nil)
	}
}
