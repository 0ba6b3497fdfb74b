package rendezvous

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"p2pd/internal/gate"
	"p2pd/internal/netif"
	"p2pd/internal/ports"
)

const (
	// maxStreams bounds inbound gossip connections, each of which lasts a moment.
	maxStreams = 256
	// maxStreamBytes bounds what all open connections together have read. memberlist would buffer 20 MiB from each before it checks the key.
	maxStreamBytes = 32 << 20
	// dialStagger is the head start that each of a node's addresses gets over the next.
	dialStagger = 100 * time.Millisecond
	maxDatagram = 64 << 10
)

// transport carries memberlist's traffic. memberlist knows a node only by name; this knows its addresses. When a UDP
// probe goes unanswered memberlist tries TCP, which here races the node's addresses, and UDP then follows the winner.
type transport struct {
	cluster  *Cluster
	tcp      net.Listener
	udp      *net.UDPConn
	port     uint16
	packets  chan *memberlist.Packet
	streams  chan net.Conn
	gate     gate.Gate
	buffered atomic.Int64

	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup
	working map[string]netip.AddrPort // by node; guarded by cluster.mu
}

func listen(c *Cluster) (*transport, error) {
	tcp, udp, err := ports.Listen(c.config.Bind, c.config.Port)
	if err != nil {
		return nil, err
	}
	t := &transport{
		cluster: c, tcp: tcp, udp: udp, port: netif.AddrOf(tcp.Addr()).Port(),
		packets: make(chan *memberlist.Packet), streams: make(chan net.Conn), working: map[string]netip.AddrPort{},
	}
	t.gate.Limit = maxStreams
	t.ctx, t.cancel = context.WithCancel(context.Background())
	t.workers.Go(t.readPackets)
	t.workers.Go(func() { gate.AcceptAll(tcp, t.admit) })
	return t, nil
}

func (t *transport) readPackets() {
	buf := make([]byte, maxDatagram)
	for t.ctx.Err() == nil {
		if n, from, _ := t.udp.ReadFrom(buf); n > 0 {
			select {
			case t.packets <- &memberlist.Packet{Buf: bytes.Clone(buf[:n]), From: from, Timestamp: time.Now()}:
			case <-t.ctx.Done():
			}
		}
	}
}

// stream is a connection that is bounded in bytes, and ends with the transport at the latest.
type stream struct {
	net.Conn
	transport *transport
	read      atomic.Int64
	disarm    func() bool
	leave     func() bool
}

func (t *transport) track(conn net.Conn, leave func() bool) *stream {
	return &stream{Conn: conn, transport: t, disarm: context.AfterFunc(t.ctx, func() { conn.Close() }), leave: leave}
}

func (s *stream) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	s.read.Add(int64(n))
	if s.transport.buffered.Add(int64(n)) > maxStreamBytes {
		return 0, errors.New("too much gossip is arriving at once")
	}
	return n, err
}

// Write closes the stream on an error, because memberlist drops one unclosed when it cannot write its label.
func (s *stream) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if err != nil {
		s.Close()
	}
	return n, err
}

func (s *stream) Close() error {
	s.transport.buffered.Add(-s.read.Swap(0))
	s.disarm()
	s.leave()
	return s.Conn.Close()
}

func (t *transport) admit(conn net.Conn) {
	select {
	case t.streams <- t.track(conn, t.gate.Enter(conn)):
	case <-t.ctx.Done():
	}
}

// candidates lists where to try for an address, best first.
func (t *transport) candidates(to memberlist.Address) ([]netip.AddrPort, error) {
	asked, err := netip.ParseAddrPort(to.Addr)
	if err != nil {
		return nil, err
	}
	c := t.cluster
	c.mu.Lock()
	defer c.mu.Unlock()
	m, live := c.live[to.Name]
	if !live {
		m = c.lost[to.Name].Member
	}
	// An address that this node has too, such as a container bridge's, leads back here.
	own := func(address netip.AddrPort) bool {
		return slices.ContainsFunc(c.self.Addresses, func(a Address) bool { return a.Gossip() == address })
	}
	var all []netip.AddrPort
	for _, a := range m.Addresses {
		if !own(a.Gossip()) {
			all = append(all, a.Gossip())
		}
	}
	// Apart from the placeholder, memberlist asks for an address that is being joined, or that a ping came from.
	placeholder := to.Name != "" && asked.Addr().IsUnspecified()
	if !placeholder && (len(all) == 0 || !slices.Contains(all, asked) && !own(asked)) {
		all = append(all, asked)
	}
	if i := slices.Index(all, t.working[to.Name]); i > 0 {
		all[0], all[i] = all[i], all[0]
	}
	return all, nil
}

func (t *transport) WriteToAddress(packet []byte, to memberlist.Address) (time.Time, error) {
	candidates, err := t.candidates(to)
	if err != nil {
		return time.Time{}, err
	}
	// An address with no route is like one that does not answer. An error here would skip the fallback to TCP.
	for _, address := range candidates {
		if _, err := t.udp.WriteToUDPAddrPort(packet, address); err == nil {
			break
		}
	}
	return time.Now(), nil
}

func (t *transport) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	candidates, err := t.candidates(to)
	if err != nil {
		return nil, err
	}
	if len(candidates) == 0 {
		return nil, fmt.Errorf("node %q has no address that leads to it", to.Name)
	}
	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	defer cancel()
	conns, errs := make([]net.Conn, len(candidates)), make([]error, len(candidates))
	stagger := min(dialStagger, timeout/time.Duration(2*len(candidates)))
	var attempts sync.WaitGroup
	for i, address := range candidates {
		attempts.Go(func() {
			select {
			case <-time.After(time.Duration(i) * stagger):
			case <-ctx.Done():
			}
			if conns[i], errs[i] = new(net.Dialer).DialContext(ctx, "tcp", address.String()); errs[i] == nil {
				cancel()
			}
		})
	}
	attempts.Wait()
	winner := slices.Index(errs, nil)
	if winner < 0 {
		return nil, errs[0]
	}
	for _, loser := range conns[winner+1:] {
		if loser != nil {
			loser.Close()
		}
	}
	if len(candidates) > 1 {
		t.cluster.mu.Lock()
		t.working[to.Name] = candidates[winner]
		t.cluster.mu.Unlock()
	}
	return t.track(conns[winner], func() bool { return false }), nil
}

// FinalAdvertiseAddr gives every node the same placeholder. memberlist ignores a node whose address has changed until
// it takes it for dead, which is never if it still answers at another. With no port, a ping is answered at its source.
func (t *transport) FinalAdvertiseAddr(string, int) (net.IP, int, error) { return net.IPv4zero, 0, nil }

func (t *transport) WriteTo(packet []byte, address string) (time.Time, error) {
	return t.WriteToAddress(packet, memberlist.Address{Addr: address})
}

func (t *transport) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	return t.DialAddressTimeout(memberlist.Address{Addr: address}, timeout)
}

func (t *transport) PacketCh() <-chan *memberlist.Packet { return t.packets }
func (t *transport) StreamCh() <-chan net.Conn           { return t.streams }

func (t *transport) Shutdown() error {
	t.cancel()
	err := errors.Join(t.tcp.Close(), t.udp.Close())
	t.workers.Wait()
	return err
}
