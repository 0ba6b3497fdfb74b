package rendezvous

// A tunnel is a side connection that carries memberlist's packets both ways. Like UDP, it drops what it cannot deliver.
//
// Packets for a hidden node go to the members that hold its anchors, which forward them. So a ping between two
// hidden nodes takes no handshake, and needs no relay.

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/wire"
)

const (
	// A tunnel that has broken in silence, as when a NAT changes its address, must be replaced before memberlist
	// gives the node up. That takes 5 s at the least.
	tunnelHeartbeat = 500 * time.Millisecond
	tunnelSilence   = 2 * time.Second
	// tunnelIdle is how long its dialler keeps a tunnel that carries no packets.
	tunnelIdle = 30 * time.Second
	// redialPause follows a dial that has failed.
	redialPause = time.Second

	// Beyond these, the tunnel that has gone longest without a packet is closed.
	maxDialledTunnels  = 64
	maxAcceptedTunnels = 1024
	// tunnelQueue is the packets that may wait for one tunnel.
	tunnelQueue = 32

	// forwarders is how many members each get a copy of a packet, so that the loss of one casts no suspicion on others.
	forwarders = 2
)

// tunnels is all of a node's tunnels.
type tunnels struct {
	cluster *Cluster
	ctx     context.Context // outlasts the cluster's, for its farewell
	cancel  context.CancelFunc
	workers sync.WaitGroup

	// mu guards what follows, and the tunnels' fields. It is taken after Cluster.mu.
	mu sync.Mutex
	// Two nodes may dial each other at once. Keeping both tunnels spares them an agreement on which to close.
	dialled, accepted map[string]*tunnel
}

type tunnel struct {
	node   string
	frames chan []byte
	ctx    context.Context
	close  context.CancelFunc

	open  bool      // its dial has succeeded
	heard time.Time // the last frame, even a heartbeat
	used  time.Time // the last packet either way
}

func newTunnels(c *Cluster) *tunnels {
	ts := &tunnels{cluster: c, dialled: map[string]*tunnel{}, accepted: map[string]*tunnel{}}
	ts.ctx, ts.cancel = context.WithCancel(context.Background())
	return ts
}

// stop closes every tunnel, and waits.
func (ts *tunnels) stop() {
	ts.mu.Lock()
	ts.cancel()
	ts.mu.Unlock()
	ts.workers.Wait()
}

// send finds a packet's way to a node.
func (ts *tunnels) send(to Member, packet []byte) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	direct := ts.best(to.Name)
	if direct != nil {
		direct.queue("", packet)
		return
	}

	holders := to.Anchors
	if !to.hidden() || slices.Contains(holders, ts.cluster.config.Node) {
		ts.dial(to.Name).queue("", packet)
		// Until that connects, which it may never, a neighbour may have a way.
		holders = ts.neighbors()
	}
	for _, holder := range holders[:min(len(holders), forwarders)] {
		ts.toward(holder).queue(to.Name, packet)
	}
}

// sendThrough sends a packet to a node by way of a neighbour, which may be that node itself.
func (ts *tunnels) sendThrough(neighbor, to string, packet []byte) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if to == neighbor {
		to = ""
	}
	ts.toward(neighbor).queue(to, packet)
}

// forward passes a packet on, for the last time. Only for a node whose anchor it holds does this one dial.
func (ts *tunnels) forward(to string, packet []byte) {
	holdsAnchor := ts.cluster.holdsAnchorOf(to)

	ts.mu.Lock()
	defer ts.mu.Unlock()
	if holdsAnchor || ts.best(to) != nil {
		ts.toward(to).queue("", packet)
	}
}

func (ts *tunnels) isOpen(node string) bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return ts.best(node) != nil
}

// best returns the open tunnel on which a node was last heard, or nil. It needs ts.mu, as do the next four.
func (ts *tunnels) best(node string) *tunnel {
	dialled, accepted := ts.dialled[node], ts.accepted[node]
	if dialled == nil || !dialled.open || accepted != nil && accepted.heard.After(dialled.heard) {
		return accepted
	}
	return dialled
}

// toward returns a tunnel to a node, which may still be connecting.
func (ts *tunnels) toward(node string) *tunnel {
	t := ts.best(node)
	if t == nil {
		t = ts.dial(node)
	}
	return t
}

// neighbors returns a few nodes to which this one has dialled a tunnel.
func (ts *tunnels) neighbors() (nodes []string) {
	for node, t := range ts.dialled {
		if t.open && len(nodes) < forwarders {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// dial does nothing new if a dial is under way.
func (ts *tunnels) dial(node string) *tunnel {
	t := ts.dialled[node]
	if t != nil {
		return t
	}
	t = ts.add(ts.dialled, maxDialledTunnels, node)
	if ts.ctx.Err() == nil {
		ts.workers.Go(func() { ts.connect(t) })
	}
	return t
}

// add puts a new tunnel in a table, in place of the node's last one or, if the table is full, of the idlest.
func (ts *tunnels) add(table map[string]*tunnel, limit int, node string) *tunnel {
	replaced := table[node]
	if replaced == nil && len(table) >= limit {
		for _, t := range table {
			if replaced == nil || t.used.Before(replaced.used) {
				replaced = t
			}
		}
	}
	if replaced != nil {
		replaced.close()
		delete(table, replaced.node)
	}

	t := &tunnel{node: node, frames: make(chan []byte, tunnelQueue), used: awake.Now()}
	t.ctx, t.close = context.WithCancel(ts.ctx)
	table[node] = t
	return t
}

func (ts *tunnels) remove(table map[string]*tunnel, t *tunnel) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.close()
	if table[t.node] == t {
		delete(table, t.node)
	}
}

// connect is the life of a tunnel that this node dials.
func (ts *tunnels) connect(t *tunnel) {
	defer ts.remove(ts.dialled, t)
	ctx, cancel := awake.WithTimeout(t.ctx, gossipTimeout)
	conn, err := ts.cluster.dialSide(ctx, t.node, forTunnel)
	cancel()
	if err != nil {
		ts.cluster.config.Log.Debug("no tunnel for gossip", "node", t.node, "cause", err)
		ts.cluster.pause(redialPause)
		return
	}

	ts.mu.Lock()
	t.open, t.heard = true, awake.Now()
	ts.mu.Unlock()
	ts.run(t, conn)
}

// serve starts a tunnel that another node has dialled.
func (ts *tunnels) serve(conn net.Conn, node string) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.ctx.Err() != nil {
		conn.Close()
		return
	}
	t := ts.add(ts.accepted, maxAcceptedTunnels, node)
	t.open, t.heard = true, awake.Now()
	ts.workers.Go(func() {
		defer ts.remove(ts.accepted, t)
		ts.run(t, conn)
	})
}

// run returns when the tunnel has ended.
func (ts *tunnels) run(t *tunnel, conn net.Conn) {
	_ = conn.SetDeadline(time.Time{})
	silence := awake.AfterFunc(tunnelSilence, t.close)
	defer silence.Stop()

	var both sync.WaitGroup
	both.Go(func() {
		defer t.close()
		ts.read(t, conn, silence)
	})
	both.Go(func() {
		defer t.close()
		ts.write(t, conn)
	})
	<-t.ctx.Done()
	conn.Close()
	both.Wait()
}

func (ts *tunnels) read(t *tunnel, conn net.Conn, silence *awake.Timer) {
	buffered := bufio.NewReaderSize(conn, maxSideFrame)
	for {
		to, packet, err := readTunnelFrame(buffered)
		if err != nil {
			return
		}
		silence.Reset(tunnelSilence)
		ts.mu.Lock()
		t.heard = awake.Now()
		if len(packet) > 0 {
			t.used = t.heard
		}
		ts.mu.Unlock()

		switch {
		case len(packet) == 0:
		case to == "":
			ts.cluster.transport.deliver(packet, tunnelAddr(t.node))
		default:
			ts.forward(to, packet)
		}
	}
}

func (ts *tunnels) write(t *tunnel, conn net.Conn) {
	for !ts.isIdle(t) {
		var frame []byte
		select {
		case <-t.ctx.Done():
			return
		case frame = <-t.frames:
		case <-time.After(tunnelHeartbeat):
			frame = tunnelFrame("", nil)
		}
		_, err := conn.Write(frame)
		if err != nil {
			return
		}
	}
}

func (ts *tunnels) isIdle(t *tunnel) bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return ts.dialled[t.node] == t && awake.Since(t.used) > tunnelIdle
}

// queue needs tunnels.mu. If to is not empty, the other end forwards the packet.
func (t *tunnel) queue(to string, packet []byte) {
	t.used = awake.Now()
	select {
	case t.frames <- tunnelFrame(to, packet):
	default:
	}
}

func tunnelFrame(to string, packet []byte) []byte {
	return wire.Writer(nil).Bytes(wire.Writer(nil).Text(to).Bytes(packet))
}

func readTunnelFrame(from io.Reader) (to string, packet []byte, err error) {
	body, err := readSideFrame(from)
	if err != nil {
		return "", nil, err
	}
	r := wire.NewReader(body)
	to, packet = r.Text(), r.Bytes()
	return to, packet, r.Err()
}

// tunnelAddr is the neighbour from which a packet came, in the form of host and port that memberlist insists on.
type tunnelAddr string

const tunnelPort = ":tunnel"

func (tunnelAddr) Network() string  { return "tunnel" }
func (a tunnelAddr) String() string { return url.QueryEscape(string(a)) + tunnelPort }

func parseTunnelAddr(address string) (neighbor string, ok bool) {
	host, ok := strings.CutSuffix(address, tunnelPort)
	neighbor, err := url.QueryUnescape(host)
	return neighbor, ok && err == nil
}
