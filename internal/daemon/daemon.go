// Package daemon opens a node's ports, wires its parts together, and starts and stops them in order.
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
	"sync"
	"sync/atomic"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/descriptors"
	"p2pd/internal/flow"
	"p2pd/internal/gate"
	"p2pd/internal/loopback"
	"p2pd/internal/netif"
	"p2pd/internal/observe"
	"p2pd/internal/peer"
	"p2pd/internal/quiet"
	"p2pd/internal/session"
	"p2pd/internal/stream"
	"p2pd/internal/weights"
	"p2pd/link"
	"p2pd/rendezvous"
)

// farewellTimeout is how long a stopping daemon waits for peers to hear that its ranks are gone.
const farewellTimeout = time.Second

// Daemon is one running node.
type Daemon struct {
	config   Config
	warnings *quiet.Logger
	started  time.Time
	newKeys  atomic.Pointer[[][]byte] // those of the last SetKeys
	keyFault atomic.Pointer[error]    // why the key file cannot be used, if it cannot
	silent   atomic.Bool              // it has handed everything back, and tells nobody what becomes of it here

	watchers       watchers
	membersLearned chan struct{} // wakes the survey of the vicinity

	descriptors *descriptors.Reserve
	socket      *socket
	links       *link.Endpoint
	self        *loopback.Bundle
	flows       *flow.Layer
	peers       *peer.Exchange
	cluster     *rendezvous.Cluster
	store       *weights.Store
	streams     *stream.Engine
	observer    *observe.Observer
	sessions    *session.Server
	http        *http.Server
	httpAddr    netip.AddrPort

	stopping chan struct{}
	workers  sync.WaitGroup
	closing  sync.Once
}

// Start returns a daemon that is ready for clients.
func Start(config Config) (*Daemon, error) {
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	config.Chunks = cmp.Or(config.Chunks, DefaultChunks)
	config.Grace = cmp.Or(config.Grace, defaultGrace)

	d := &Daemon{config: config, warnings: quiet.New(config.Log), started: time.Now(), stopping: make(chan struct{})}
	d.membersLearned = make(chan struct{}, 1)
	d.watchers.byNode = map[string]watcher{}
	d.self = loopback.Start(config.Name, handler{d})
	d.flows = flow.New(flowNetwork{network{d}}, flow.DefaultLimits, d.incarnation())
	d.peers = peer.NewExchange(peerNetwork{network{d}})
	d.observer = observe.New(config.Name, d.peers)

	web, err := d.listen()
	if err != nil {
		d.Close()
		return nil, err
	}
	d.serve(web)
	return d, nil
}

// incarnation tells this run of the node from earlier ones.
func (d *Daemon) incarnation() uint64 { return uint64(d.started.UnixNano()) }

// listen opens the socket and the ports, and joins the cluster. It returns the listener for HTTP.
func (d *Daemon) listen() (net.Listener, error) {
	config := d.config
	advertised, err := parseAdvertised(config.Advertise)
	err = errors.Join(err, config.Chunks.Validate())
	if err != nil {
		return nil, err
	}
	d.descriptors, err = descriptors.Hold(config.Log)
	if err != nil {
		return nil, err
	}

	// The socket comes first: it is what tells a second daemon that one is running.
	d.socket, err = listenSocket(config)
	if err != nil {
		return nil, err
	}
	last := config.predecessor()
	err = takePort(config.LinkPort, last.LinkPort, nil, d.listenLinks)
	if err != nil {
		return nil, err
	}
	var web net.Listener
	err = takePort(config.HTTPPort, last.HTTPPort, nil, func(port uint16) (err error) {
		web, err = d.listenHTTP(port)
		return err
	})
	if err != nil {
		return nil, err
	}
	spares := rendezvous.SparePorts(config.Cluster, config.Name)
	err = takePort(config.GossipPort, last.GossipPort, spares, func(port uint16) error { return d.join(port, advertised) })
	if err != nil {
		return nil, errors.Join(err, web.Close())
	}
	return web, nil
}

func (d *Daemon) listenLinks(port uint16) (err error) {
	config := d.config
	d.links, err = link.Listen(link.Config{
		Node: config.Name, Incarnation: d.incarnation(), Keys: config.Keys, Cluster: config.Cluster,
		Bind: config.Bind, Port: port, Interfaces: config.Interfaces, Transports: config.Transports,
		Links: config.Links, Plaintext: config.Plaintext, NoRelay: config.NoRelay, Grace: config.Grace, Idle: config.Idle, Log: config.Log,
		Compress: config.Compress, Trace: d.observer.Recorder.Crossed, Admit: d.descriptors.Check,
		Gossip: func(conn net.Conn) { d.cluster.Adopt(conn) },
	})
	return err
}

func (d *Daemon) join(port uint16, given []advertised) (err error) {
	config := d.config
	d.cluster, err = rendezvous.Join(rendezvous.Config{
		Node: config.Name, Incarnation: d.incarnation(), Keys: config.Keys, Cluster: config.Cluster, Site: config.Site,
		Bind: config.Bind, Port: port, Seeds: config.Seeds, Remembered: config.remembered(), Log: config.Log,
		Addresses: func(gossipPort uint16) ([]rendezvous.Address, error) { return d.addresses(given, gossipPort) },
		Links:     d.links, HasSpares: config.Note != nil, NoRelay: config.NoRelay,
	})
	return err
}

// serve makes the parts that clients use, and then lets peers, scrapes and clients in.
func (d *Daemon) serve(web net.Listener) {
	config := d.config
	d.store = d.newStore()
	d.streams = d.newStreams()
	d.sessions = session.NewServer(session.Config{
		Node: config.Name, Site: config.Site, Incarnation: d.incarnation(), Chunks: config.Chunks,
		Grace: config.Grace, RestartWait: config.RestartWait, Private: config.Private, Log: config.Log,
		Flows: d.flows, Network: groupNetwork{network{d}}, Cluster: d.cluster, Store: d.store, Streams: d.streams,
		ElasticNetwork: elasticNetwork{network{d}}, Observer: d.observer, Shortage: d.shortage, Unmet: d.unmet, IsNear: d.isNear,
	})
	d.observer.Start(observe.Subject{
		Node: observed{d.sessions, d}, Links: d.links, Cluster: d.cluster, Store: d.store, Streams: d.streams,
		Compression: config.Compress, Grace: config.Grace,
	})
	d.http = d.observer.HTTPServer(d.Healthy, d.ready, config.Log)

	d.links.Start(handler{d})
	known := d.learnMembers(nil)
	d.links.KeepAnchors(d.cluster.SetAnchors)
	d.workers.Go(func() { d.followMembers(known) })
	d.workers.Go(d.surveyVicinity)
	d.workers.Go(d.watchDescriptors)
	d.workers.Go(func() { _ = d.http.Serve(web) }) // it ends when Close says so
	d.workers.Go(func() { gate.AcceptAll(d.socket.listener, d.attach) })
}

func (d *Daemon) attach(accepted net.Conn) {
	socket, _ := accepted.(*net.UnixConn)
	if d.socket.admits(socket) {
		d.sessions.Attach(socket)
	} else {
		d.sessions.Refuse(socket)
	}
}

func (d *Daemon) listenHTTP(port uint16) (net.Listener, error) {
	address := net.TCPAddr{IP: d.config.Bind.AsSlice(), Port: int(port)}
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

// SetKeyFileFault says why the key file cannot be used, for the status to report. Nil ends the report.
func (d *Daemon) SetKeyFileFault(fault error) { d.keyFault.Store(&fault) }

// SetKeys replaces the cluster keys, and closes the connections that were made with any other.
func (d *Daemon) SetKeys(keys [][]byte) error {
	if err := d.links.SetKeys(keys); err != nil {
		return err
	}
	d.newKeys.Store(&keys)
	return d.cluster.SetKeys(keys)
}

// Deserted is closed when a private daemon has no client left. It is never closed for any other.
func (d *Daemon) Deserted() <-chan struct{} { return d.sessions.Deserted() }

// Drain is Close for a daemon that will be back: its clients and its peers wait for that, and their groups go on.
// It reports false if ctx has ended while something was left that the next daemon cannot take up.
func (d *Daemon) Drain(ctx context.Context) (finished bool) {
	defer d.Close()
	if d.config.RestartWait == 0 {
		return true
	}
	d.socket.listener.Close()
	return d.sessions.Drain(ctx)
}

// Close ends clients, then the store, then gossip, then links, and waits for them all. It may be repeated.
func (d *Daemon) Close() { d.closing.Do(d.close) }

// close also undoes a Start that has failed midway.
func (d *Daemon) close() {
	serving := d.sessions != nil
	close(d.stopping)
	if d.socket != nil {
		d.socket.close()
	}
	if serving {
		d.http.Close()
		d.sessions.Close()
		d.streams.Close()
	}
	d.workers.Wait()
	d.observer.Close()
	d.peers.Close()

	if serving {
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
	if d.descriptors != nil {
		d.descriptors.Close()
	}
}
