package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/gate"
	"p2pd/internal/headroom"
	"p2pd/internal/netif"
	"p2pd/internal/ports"
	"p2pd/internal/quiet"
	"p2pd/internal/stripe"
)

type (
	// Key names a chunk within a bundle: a Flow that is never reused, and an Index.
	Key = stripe.Key
	// Chunk is a Key and its Data. Each Share gets an equal part of a bundle; Behind is how much of the transfer follows.
	// Backing is the File and Offset at which Data is mapped, if it may be sent from there with no copy.
	Chunk = stripe.Chunk
)

// Handler is told what happens. Its methods may use the endpoint, and must not block.
// Message and Down come one at a time for each peer, in order. All other calls may be concurrent.
type Handler interface {
	// Message delivers what the peer sent. msg is valid only during the call.
	Message(peer string, msg []byte)
	// Arriving says that a chunk is on its way in that is not expected. The handler may call Expect now.
	// If it does not, the bytes are discarded, and the sender hears Refused if they are wanted and otherwise Sent.
	// The chunk may be a second copy of one that has landed, even before Landed has said so.
	Arriving(peer string, key Key, length int) (wanted bool)
	// Landed says that an expected chunk is whole in its memory.
	Landed(peer string, key Key)
	// Sent says that the peer needs no more of a chunk that was put.
	Sent(peer string, key Key)
	// Refused says that the peer wants a chunk but had no memory for it. The same key may be put again.
	Refused(peer string, key Key)
	// Down says that the bundle has failed, with all that it held. The next use opens a new one.
	Down(peer string, cause error)
}

// Endpoint is one node's end of all its bundles. It is safe for concurrent use.
type Endpoint struct {
	config     Config
	warnings   *quiet.Logger
	identity   atomic.Pointer[identity]
	tcp        net.Listener
	quic       *quicListener
	gate       gate.Gate
	refused    atomic.Int64
	interfaces netif.Cache
	headroom   headroom.Meter

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup

	// deliver keeps the handler's calls in the order of the events. It is taken before mu.
	deliver sync.Mutex
	handler Handler

	// mu guards what follows, and every peer, bundle and link. It is never held across I/O or a call of the handler.
	mu         sync.Mutex
	peers      map[string]*peer
	advertised []netip.AddrPort
	lastBundle uint64
	incoming   int // data links, over all bundles
	senders    int // bundles that want data links
	mtuChecks  int // under way
	savings    Savings
}

// peer is what outlives a bundle.
type peer struct {
	name        string
	addresses   []netip.AddrPort
	bundle      *bundle
	mtuChecks   map[route]mtuCheck
	lastFailure failure
}

// failure is why a bundle failed, which its other end is told when it asks for it.
type failure struct {
	bundle uint64
	cause  string
}

// Listen opens the endpoint's port. Nothing is accepted until Start.
func Listen(config Config) (*Endpoint, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	config.Incarnation = cmp.Or(config.Incarnation, uint64(time.Now().UnixNano()))
	config.Grace, config.Idle = cmp.Or(config.Grace, defaultGrace), cmp.Or(config.Idle, defaultIdle)
	config.Log, config.Compress = cmp.Or(config.Log, slog.New(slog.DiscardHandler)), cmp.Or(config.Compress, Auto)
	if len(config.Transports) == 0 {
		config.Transports = []Transport{TCP}
	}
	// TCP sorts first, so control uses it when both are dialled.
	config.Transports = slices.Compact(slices.Sorted(slices.Values(config.Transports)))
	slices.Reverse(config.Transports)

	e := &Endpoint{config: config, warnings: quiet.New(config.Log), peers: map[string]*peer{}, lastBundle: config.Incarnation}
	e.gate.Limit = maxHandshakes
	if err := e.SetKeys(config.Keys); err != nil {
		return nil, err
	}
	tcp, udp, err := ports.Listen(config.Bind, config.Port)
	if err != nil {
		return nil, fmt.Errorf("opening the link port: %w", err)
	}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	if e.quic, err = listenQUIC(udp, e.serverTLS(), maxHandshakes, e.refuse); err != nil {
		return nil, errors.Join(err, tcp.Close(), udp.Close())
	}
	e.tcp = tcp
	control(tcp, startNear)
	return e, nil
}

// Start begins to accept links. It must be called once, before the endpoint is used to reach a peer.
func (e *Endpoint) Start(handler Handler) {
	e.handler = handler
	e.workers.Go(e.acceptTCP)
	e.workers.Go(e.acceptQUIC)
}

// Port returns the port that the endpoint listens on.
func (e *Endpoint) Port() uint16 { return netif.AddrOf(e.tcp.Addr()).Port() }

// Drain waits until peers that are in reach have acknowledged every message, or ctx ends.
func (e *Endpoint) Drain(ctx context.Context) {
	pending := func() bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		for _, p := range e.peers {
			if p.bundle != nil && p.bundle.controlLink != nil {
				if _, waiting := p.bundle.control.Waiting(); waiting {
					return true
				}
			}
		}
		return false
	}
	for pending() && ctx.Err() == nil {
		time.Sleep(busyTick)
	}
}

// Close ends every link and waits. Afterwards no lent memory is touched and the handler is not called.
func (e *Endpoint) Close() error {
	e.mu.Lock()
	first := e.ctx.Err() == nil
	e.cancel()
	for _, p := range e.peers {
		if p.bundle != nil {
			p.bundle.end()
		}
	}
	e.mu.Unlock()
	var err error
	if first {
		err = e.tcp.Close()
	}
	e.workers.Wait()
	if first {
		err = errors.Join(err, e.quic.Close())
	}
	return err
}

// Advertise sets the addresses that this node states in its handshakes, for peers that have not heard of it otherwise.
func (e *Endpoint) Advertise(addresses []netip.AddrPort) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.advertised = slices.Clone(addresses)
}

// SetPeer says where a node listens, best address first.
func (e *Endpoint) SetPeer(name string, addresses []netip.AddrPort) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.peer(name).setAddresses(addresses)
}

// Forget drops what is known of a node, unless its bundle is in use.
func (e *Endpoint) Forget(name string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if p := e.peers[name]; p != nil && (p.bundle == nil || p.bundle.dormant()) {
		if p.bundle != nil {
			p.bundle.end()
		}
		delete(e.peers, name)
	}
}

// Send queues a copy of msg for the peer. It leaves with Flush, or within 10 ms.
func (e *Endpoint) Send(peer string, msg []byte) {
	e.use(peer, func(b *bundle, now time.Time) { b.send(now, msg) })
}

// Put lends a chunk for sending. If the peer does not expect it, its handler is asked.
func (e *Endpoint) Put(peer string, chunk Chunk) {
	e.use(peer, func(b *bundle, now time.Time) { b.put(now, chunk) })
}

// Expect lends memory for a chunk of exactly that length.
func (e *Endpoint) Expect(peer string, key Key, memory []byte) {
	e.use(peer, func(b *bundle, _ time.Time) { b.landing.Expect(key, memory) })
}

// Recall takes back a chunk that was put.
func (e *Endpoint) Recall(peer string, key Key) {
	e.ifOpen(peer, func(b *bundle) { b.scheduler.Recall(key) })
}

// Revoke takes back memory that was lent to Expect.
func (e *Endpoint) Revoke(peer string, key Key) {
	e.ifOpen(peer, func(b *bundle) { b.landing.Revoke(key) })
}

// Watch sets whether the peer is probed while there is nothing to send, so that its loss is reported. Down turns it off.
func (e *Endpoint) Watch(peer string, on bool) {
	if on {
		e.use(peer, func(b *bundle, _ time.Time) { b.watched = true })
	} else {
		e.ifOpen(peer, func(b *bundle) { b.watched = false })
	}
}

// Width returns the number of data links over which chunks for the peer would be spread.
func (e *Endpoint) Width(peer string) (links int) {
	e.use(peer, func(b *bundle, _ time.Time) { links = b.width() })
	return links
}

// Window returns how many bytes, put in chunks of the given size and not yet sent, keep all the links to the peer busy.
func (e *Endpoint) Window(peer string, chunkSize int64) (bytes int64) {
	e.use(peer, func(b *bundle, _ time.Time) { bytes = b.scheduler.Window(b.width(), chunkSize) })
	return bytes
}

// InFlight returns twice what the paths to the peer carry in a round trip.
func (e *Endpoint) InFlight(peer string) (bytes int64) {
	e.ifOpen(peer, func(b *bundle) { bytes = b.scheduler.InFlight(b.roundTrip()) })
	return bytes
}

// Open dials the links to the peer in the background, so that a first transfer finds them up.
func (e *Endpoint) Open(peer string) {
	e.use(peer, func(b *bundle, now time.Time) { b.open(now) })
}

// Backlog returns how many bytes of messages the peer has not acknowledged. At 64 MiB the bundle fails.
func (e *Endpoint) Backlog(peer string) (bytes int) {
	e.ifOpen(peer, func(b *bundle) { bytes = b.control.Backlog() })
	return bytes
}

// use runs f on the peer's bundle, which it opens if need be.
func (e *Endpoint) use(name string, f func(*bundle, time.Time)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ctx.Err() == nil {
		b, now := e.bundleFor(e.peer(name)), awake.Now()
		f(b, now)
		b.touch(now)
	}
}

func (e *Endpoint) ifOpen(name string, f func(*bundle)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if p := e.peers[name]; p != nil && p.bundle != nil {
		f(p.bundle)
	}
}

func (e *Endpoint) peer(name string) *peer {
	p := e.peers[name]
	if p == nil {
		p = &peer{name: name, mtuChecks: map[route]mtuCheck{}}
		e.peers[name] = p
	}
	return p
}

func (p *peer) setAddresses(addresses []netip.AddrPort) {
	if slices.Equal(p.addresses, addresses) {
		return
	}
	p.addresses = slices.Clone(addresses)
	if p.bundle != nil {
		p.bundle.paths.surveyed = time.Time{}
		p.bundle.poke()
	}
}
