package link

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/relay"
)

// peer is another node: its bundle, and what outlives that. No lock of this package spans two peers.
type peer struct {
	name string

	// ordering keeps the handler's Message and Down in the order of the events. It is taken before mu.
	ordering sync.Mutex

	// mu guards what follows, the bundle and its links. It is never held across I/O or a call of the handler.
	mu          sync.Mutex
	addresses   []netip.AddrPort
	joinedAt    netip.AddrPort // where DialAddress last found it
	bundle      *bundle
	mtuChecks   map[route]mtuCheck
	lastFailure failure
	forgotten   bool // it has left Endpoint.peers
	relays      peerRelays
	farLegs     farLegs
	reachability
}

// failure is why a bundle failed, which its other end is told in the next handshake.
type failure struct {
	bundle uint64
	cause  string
}

// findPeer returns nil for a node that is not known.
func (e *Endpoint) findPeer(name string) *peer {
	found, _ := e.peers.Load(name)
	p, _ := found.(*peer)
	return p
}

// peer adds the node if it is not known. The result may have been forgotten by the time that it is locked.
func (e *Endpoint) peer(name string) *peer {
	p := e.findPeer(name)
	if p == nil {
		found, _ := e.peers.LoadOrStore(name, &peer{name: name, mtuChecks: map[route]mtuCheck{}})
		p, _ = found.(*peer)
	}
	return p
}

// lockPeer returns the peer with its mu held.
func (e *Endpoint) lockPeer(name string) *peer {
	for {
		p := e.peer(name)
		p.mu.Lock()
		if !p.forgotten {
			return p
		}
		p.mu.Unlock()
	}
}

// lockPeerInOrder returns the peer with both its ordering and its mu held.
func (e *Endpoint) lockPeerInOrder(name string) *peer {
	for {
		p := e.peer(name)
		p.ordering.Lock()
		p.mu.Lock()
		if !p.forgotten {
			return p
		}
		p.mu.Unlock()
		p.ordering.Unlock()
	}
}

// use runs f under the peer's lock on its bundle, which it opens if need be.
func (e *Endpoint) use(name string, f func(*bundle, time.Time)) {
	p := e.lockPeer(name)
	defer p.mu.Unlock()
	if e.ctx.Err() != nil {
		return
	}

	b, now := e.bundleFor(p), awake.Now()
	f(b, now)
	b.touch(now)
}

// ifOpen runs f under the peer's lock on its bundle, if it has one.
func (e *Endpoint) ifOpen(name string, f func(*bundle)) {
	p := e.findPeer(name)
	if p != nil {
		p.withBundle(f)
	}
}

// eachBundle runs f on every bundle, under its peer's lock.
func (e *Endpoint) eachBundle(f func(*bundle)) {
	for _, found := range e.peers.Range {
		p, _ := found.(*peer)
		p.withBundle(f)
	}
}

func (p *peer) withBundle(f func(*bundle)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.bundle != nil {
		f(p.bundle)
	}
}

// SetPeer says where a node listens, best address first.
func (e *Endpoint) SetPeer(name string, addresses []netip.AddrPort) {
	e.members.with(func(d *relay.Directory) { d.Set(name, addresses) })
	p := e.lockPeer(name)
	defer p.mu.Unlock()
	p.setAddresses(addresses)
	e.keeper.reconsider()
}

func (p *peer) setAddresses(addresses []netip.AddrPort) {
	if slices.Equal(p.addresses, addresses) {
		return
	}
	p.addresses = slices.Clone(addresses)
	p.everDialled = false
	p.met = false
	p.outbound = nil
	p.verdict = nil
	p.resurvey()
}

// resurvey makes the bundle look for routes at once. It needs the peer's lock.
func (p *peer) resurvey() {
	if p.bundle != nil {
		p.bundle.paths.surveyed = time.Time{}
		p.bundle.poke()
	}
}

// Forget drops what is known of a node, unless its bundle is in use.
func (e *Endpoint) Forget(name string) {
	e.members.with(func(d *relay.Directory) { d.Remove(name) })
	p := e.findPeer(name)
	if p == nil {
		return
	}
	delivering := !p.ordering.TryLock() // the handler may be waiting for a lock that the caller holds
	if delivering {
		return
	}
	defer p.ordering.Unlock()

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.bundle != nil {
		if !p.bundle.dormant() {
			return
		}
		p.bundle.end()
	}
	p.forgotten = true
	e.peers.CompareAndDelete(name, p)
	e.keeper.reconsider()
}
