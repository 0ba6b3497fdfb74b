package rendezvous

// memberlist knows a node only by name. The transport finds the way to it:
//
//	route.go   chooses, for each node, between UDP and the links
//	echo.go    tests whether UDP passes
//	tunnel.go  carries packets over the links
//	stream.go  opens streams, to a port or over the links

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"p2pd/internal/gate"
	"p2pd/internal/netif"
	"p2pd/internal/ports"
)

const maxDatagram = 64 << 10

// transport carries memberlist's traffic.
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
}

func listen(c *Cluster) (*transport, error) {
	tcp, udp, err := ports.Listen(c.config.Bind, c.config.Port)
	if err != nil {
		return nil, err
	}
	t := &transport{
		cluster: c, tcp: tcp, udp: udp, port: netif.AddrOf(tcp.Addr()).Port(),
		packets: make(chan *memberlist.Packet), streams: make(chan net.Conn),
	}
	t.gate.Limit = maxStreams
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t, nil
}

func (t *transport) start() {
	t.workers.Go(t.readPackets)
	t.workers.Go(func() { gate.AcceptAll(t.tcp, t.acceptStream) })
}

func (t *transport) readPackets() {
	buf := make([]byte, maxDatagram)
	for t.ctx.Err() == nil {
		n, from, _ := t.udp.ReadFromUDPAddrPort(buf)
		if n == 0 {
			continue
		}
		t.cluster.heardUDP()
		if isEcho(buf[:n]) {
			t.cluster.heardEcho(buf[:n], from)
		} else {
			t.deliver(bytes.Clone(buf[:n]), net.UDPAddrFromAddrPort(from))
		}
	}
}

// deliver hands a packet to memberlist, which sends any answer to from.
func (t *transport) deliver(packet []byte, from net.Addr) {
	select {
	case t.packets <- &memberlist.Packet{Buf: packet, From: from, Timestamp: time.Now()}:
	case <-t.ctx.Done():
	}
}

// WriteToAddress sends an answer back the way that its question came, which is open even through a NAT.
// Any other packet takes the node's route.
func (t *transport) WriteToAddress(packet []byte, to memberlist.Address) (time.Time, error) {
	c := t.cluster
	neighbor, cameByTunnel := parseTunnelAddr(to.Addr)
	if cameByTunnel {
		c.tunnels.sendThrough(neighbor, to.Name, packet)
		return time.Now(), nil
	}

	asked, err := netip.ParseAddrPort(to.Addr)
	if err != nil {
		return time.Time{}, err
	}
	isPlaceholder := asked.Addr().IsUnspecified()
	if isPlaceholder {
		c.sendPacket(to.Name, packet)
	} else {
		t.sendUDP(packet, asked)
	}
	return time.Now(), nil
}

// sendUDP sends to the first of the addresses to which there is a route. Having none is like getting no answer:
// on an error, memberlist would skip its fallback to a stream.
func (t *transport) sendUDP(packet []byte, addresses ...netip.AddrPort) {
	for _, address := range addresses {
		_, err := t.udp.WriteToUDPAddrPort(packet, address)
		if err == nil {
			return
		}
	}
}

// FinalAdvertiseAddr gives every node the same placeholder. memberlist ignores a node whose address has changed until
// it takes it for dead, which is never if it still answers at another. With no port, a ping is answered at its source.
func (t *transport) FinalAdvertiseAddr(string, int) (net.IP, int, error) { return net.IPv4zero, 0, nil }

func (t *transport) WriteTo(packet []byte, address string) (time.Time, error) {
	return t.WriteToAddress(packet, memberlist.Address{Addr: address})
}

func (t *transport) PacketCh() <-chan *memberlist.Packet { return t.packets }

func (t *transport) Shutdown() error {
	t.cancel()
	err := errors.Join(t.tcp.Close(), t.udp.Close())
	t.workers.Wait()
	return err
}
