// Package daemon wires p2pd's parts together, serves the socket and HTTP, and starts and stops them in order.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/collective"
	"p2pd/internal/descriptors"
	"p2pd/internal/flow"
	"p2pd/internal/gate"
	"p2pd/internal/loopback"
	"p2pd/internal/netif"
	"p2pd/internal/observe"
	"p2pd/internal/peer"
	"p2pd/internal/quiet"
	"p2pd/internal/transfer"
	"p2pd/internal/weights"
	"p2pd/link"
	"p2pd/rendezvous"
)

// farewellTimeout is how long a stopping daemon waits for peers to hear that its ranks are gone.
const farewellTimeout = time.Second

// tickDelay is short beside any timeout, and long beside a small collective.
const tickDelay = 50 * time.Millisecond

// Daemon is one running node.
type Daemon struct {
	config      Config
	warnings    *quiet.Logger
	links       *link.Endpoint
	self        *loopback.Bundle
	peers       *peer.Exchange
	cluster     *rendezvous.Cluster
	store       *weights.Store
	flows       *flow.Layer
	observer    *observe.Observer
	socket      *socket
	descriptors *descriptors.Reserve
	http        *http.Server
	httpAddr    netip.AddrPort
	greeting    gate.Gate    // clients that have not said hello
	refused     atomic.Int64 // those that were not welcomed
	started     time.Time
	incarnation uint64
	newKeys     atomic.Pointer[[][]byte] // those of the last SetKeys

	stopping chan struct{}
	deserted chan struct{}
	workers  sync.WaitGroup
	closing  sync.Once

	// mu guards what follows, and the state of every session. Payload bytes never move under it,
	// and it is never held across a wait. Release it with unlock, which sends what has been queued.
	mu          sync.Mutex
	engine      *transfer.Engine
	collectives *collective.Engine
	tickDue     bool
	groups      *rendezvous.Groups
	known       map[string]rendezvous.Member // the members that the links have been told of, live or lost
	sessions    map[*session]bool
	clients     int      // the sessions that have been welcomed
	regions     int      // what all sessions together may map
	told        []string // the nodes for which messages are queued
	unsent      []*outbox
	bench       *bench // the one that is running, if any
	benched     uint64
	scratch     []byte
	lastID      uint64
	silent      bool // it has handed everything back, and tells nobody what becomes of it here
}

// Start returns a daemon that is ready for clients.
func Start(config Config) (_ *Daemon, err error) {
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	config.Chunks, config.Grace = cmp.Or(config.Chunks, DefaultChunks), cmp.Or(config.Grace, defaultGrace)
	d := &Daemon{
		config: config, warnings: quiet.New(config.Log), stopping: make(chan struct{}), deserted: make(chan struct{}),
		known: map[string]rendezvous.Member{}, sessions: map[*session]bool{},
		started: time.Now(),
	}
	d.incarnation, d.lastID = uint64(d.started.UnixNano()), uint64(d.started.UnixMicro())
	d.greeting.Limit = maxClients
	advertised, err := parseAdvertised(config.Advertise)
	if err = errors.Join(err, config.Chunks.Validate()); err != nil {
		return nil, err
	}
	d.descriptors, err = descriptors.Hold(config.Log)
	if err != nil {
		return nil, err
	}
	d.peers = peer.NewExchange(peerNetwork{d})
	d.observer = observe.New(config.Name, d.peers)
	d.engine = transfer.New(network{d}, config.Chunks)
	d.collectives = collective.New(collectiveNetwork{network{d}}, d.observer.Tracker, d.offload)
	d.groups = d.newGroups()
	d.self = loopback.Start(config.Name, handler{d})
	defer func() {
		if err != nil {
			d.Close()
		}
	}()

	// The socket comes first: it is what tells a second daemon that one is running.
	if d.socket, err = listenSocket(config); err != nil {
		return nil, err
	}
	d.links, err = link.Listen(link.Config{
		Node: config.Name, Incarnation: d.incarnation, Keys: config.Keys, Cluster: config.Cluster,
		Bind: config.Bind, Port: config.LinkPort, Interfaces: config.Interfaces, Transports: config.Transports,
		Links: config.Links, Plaintext: config.Plaintext, Grace: config.Grace, Idle: config.Idle, Log: config.Log,
		Compress: config.Compress, Trace: d.observer.Recorder.Crossed, Admit: d.descriptors.Check,
	})
	if err != nil {
		return nil, err
	}
	web, err := d.listenHTTP()
	if err != nil {
		return nil, err
	}
	d.cluster, err = rendezvous.Join(rendezvous.Config{
		Node: config.Name, Incarnation: d.incarnation, Keys: config.Keys, Cluster: config.Cluster,
		Bind: config.Bind, Port: config.GossipPort, Seeds: config.Seeds, Log: config.Log,
		Addresses: func(gossipPort uint16) ([]rendezvous.Address, error) { return d.addresses(advertised, gossipPort) },
		Identify: func(ctx context.Context, at rendezvous.Address) (string, uint64, error) {
			return d.links.Identify(ctx, at.Link())
		},
	})
	if err != nil {
		return nil, errors.Join(err, web.Close())
	}
	d.store = d.newStore()
	d.observer.Start(observe.Subject{
		Node: observed{d}, Links: d.links, Cluster: d.cluster, Store: d.store,
		Compression: config.Compress, Grace: config.Grace,
	})
	d.http = d.observer.HTTPServer(d.Healthy, d.ready, config.Log)
	d.links.Start(handler{d})
	d.learnMembers()
	d.workers.Go(d.followMembers)
	d.workers.Go(d.watchDescriptors)
	d.workers.Go(d.awaitFirstClient)
	d.workers.Go(func() { _ = d.http.Serve(web) }) // it ends when Close says so
	d.workers.Go(func() { gate.AcceptAll(d.socket.listener, d.attach) })
	return d, nil
}

func (d *Daemon) listenHTTP() (net.Listener, error) {
	address := net.TCPAddr{IP: d.config.Bind.AsSlice(), Port: int(d.config.HTTPPort)}
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", address.String())
	if err != nil {
		return nil, fmt.Errorf("opening the HTTP port: %w", err)
	}
	d.httpAddr = netif.AddrOf(listener.Addr())
	return listener, nil
}

// Socket returns the path at which clients attach.
func (d *Daemon) Socket() string { return d.config.Socket }

// Ports returns the ports in use.
func (d *Daemon) Ports() (links, gossip, web uint16) {
	return d.links.Port(), d.cluster.Port(), d.httpAddr.Port()
}

// Failed yields an error if the daemon finds that it must stop.
func (d *Daemon) Failed() <-chan error { return d.cluster.Failed() }

// SetKeys replaces the cluster keys.
func (d *Daemon) SetKeys(keys [][]byte) error {
	if err := d.links.SetKeys(keys); err != nil {
		return err
	}
	d.newKeys.Store(&keys)
	return d.cluster.SetKeys(keys)
}

// Close ends clients, then the store, then gossip, then links, and waits for them all. It may be repeated.
func (d *Daemon) Close() {
	d.closing.Do(func() {
		d.mu.Lock()
		close(d.stopping)
		for s := range d.sessions {
			s.interrupt(errStopping)
		}
		d.unlock()
		if d.socket != nil {
			d.socket.close()
		}
		if d.http != nil {
			d.http.Close()
		}
		d.workers.Wait()
		d.observer.Close()
		d.peers.Close()
		if d.cluster != nil {
			d.store.Close()
			ctx, cancel := awake.WithTimeout(context.Background(), farewellTimeout)
			defer cancel()
			d.links.Drain(ctx)
			d.cluster.Close()
		}
		if d.links != nil {
			d.links.Close()
		}
		d.self.Close()
		d.descriptors.Close()
	})
}

func (d *Daemon) stopped() bool { return closed(d.stopping) || closed(d.deserted) }

func closed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

// unlock releases mu and writes to peers and clients from this goroutine, which spares a small message one wake-up.
func (d *Daemon) unlock() {
	if !d.tickDue && d.collectives.Lagging() {
		d.tickDue = true
		d.after(tickDelay, d.tick)
	}
	var few [8]*outbox
	unsent := append(few[:0], d.unsent...)
	for _, o := range unsent {
		o.listed = false
	}
	clear(d.unsent)
	d.unsent = d.unsent[:0]
	var fewNodes [16]string
	told := append(fewNodes[:0], d.told...)
	d.told = d.told[:0]
	d.mu.Unlock()
	for _, node := range told {
		d.links.Flush(node)
	}
	for _, o := range unsent {
		o.flush()
	}
}

// newID needs d.mu. Numbers start from the time, so that traces take none for one from an earlier run.
func (d *Daemon) newID() uint64 {
	d.lastID++
	return d.lastID
}

// after runs f under the lock, once the daemon has run for that long.
func (d *Daemon) after(delay time.Duration, f func()) *awake.Timer {
	return awake.AfterFunc(delay, func() {
		d.mu.Lock()
		defer d.unlock()
		f()
	})
}

func (d *Daemon) tick() {
	d.tickDue = false
	d.collectives.Tick()
}

// offload runs work outside the lock, and then done under it.
func (d *Daemon) offload(work, done func()) {
	d.workers.Go(func() {
		work()
		d.mu.Lock()
		defer d.unlock()
		done()
	})
}

func (d *Daemon) followMembers() {
	for {
		select {
		case <-d.stopping:
			return
		case <-d.cluster.Changed():
			d.learnMembers()
		}
	}
}

// learnMembers passes what gossip knows to the links and the groups. Lost nodes stay reachable:
// gossip may have lost a node that links have not.
func (d *Daemon) learnMembers() {
	live, lost := d.cluster.Members()
	if len(live)+len(lost) > 1 {
		if err := d.socket.notePeers(); err != nil {
			d.config.Log.Warn("after a restart, this node may answer for the store before it has met the others", "cause", err)
		}
	}

	d.mu.Lock()
	defer d.unlock()
	before := d.known
	d.known = map[string]rendezvous.Member{}
	for _, m := range slices.Concat(live, lost) {
		d.known[m.Name] = m
		var addresses []netip.AddrPort
		for _, a := range m.Addresses {
			addresses = append(addresses, a.Link())
		}
		if m.Name == d.config.Name {
			d.links.Advertise(addresses)
			continue
		}
		old, seen := before[m.Name]
		if !seen || !slices.Equal(old.Addresses, m.Addresses) {
			d.links.SetPeer(m.Name, addresses)
		}
	}
	for name := range before {
		if _, still := d.known[name]; !still {
			d.links.Forget(name)
		}
	}
	d.groups.SetMembers(awake.Now(), live, lost)
	d.store.MembersChanged()
}
