package link

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// cluster stands in for gossip: it tells each node of the others' addresses and anchors.
type cluster struct {
	t      *testing.T
	config Config

	mu      sync.Mutex
	nodes   map[string]*node
	holders map[string][]string
	// unpublished keeps anchors from the other nodes.
	unpublished bool
}

func newCluster(t *testing.T, config Config) *cluster {
	return &cluster{t: t, config: config, nodes: map[string]*node{}, holders: map[string][]string{}}
}

// add starts a node, or starts it again. It advertises the given addresses, or else the one at which it listens.
func (m *cluster) add(name string, advertised ...netip.AddrPort) *node {
	n := startNode(m.t, name, m.config)
	if advertised == nil {
		advertised = []netip.AddrPort{n.address()}
	}
	n.Advertise(advertised)

	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.nodes, name)
	for other, known := range m.nodes {
		known.SetPeer(name, advertised)
		n.SetPeer(other, known.introduce().addresses)
		n.SetAnchors(other, m.published(other))
	}
	m.nodes[name] = n
	n.KeepAnchors(func(holders []string) { m.publish(name, holders) })
	return n
}

func (m *cluster) published(name string) []string {
	if m.unpublished {
		return nil
	}
	return m.holders[name]
}

func (m *cluster) publish(name string, holders []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.holders[name] = holders
	for other, n := range m.nodes {
		if other != name {
			n.SetAnchors(name, m.published(name))
		}
	}
}

func (m *cluster) awaitHolders(name string, want ...string) {
	m.t.Helper()
	await(m.t, "the anchors of "+name, func() bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		return slices.Equal(m.holders[name], want)
	})
}

// closedPort refuses connections. Its socket is bound until the test ends, so that nothing else gets the port.
func closedPort(t *testing.T) netip.AddrPort {
	address, _ := boundPort(t)
	return address
}

// silentPort drops connections as a firewall does, because its backlog is full.
func silentPort(t *testing.T) netip.AddrPort {
	address, socket := boundPort(t)
	must(t, unix.Listen(socket, 0))
	filler, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(address))
	must(t, err)
	t.Cleanup(func() { filler.Close() })
	return address
}

func boundPort(t *testing.T) (address netip.AddrPort, socket int) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	t.Cleanup(func() { unix.Close(socket) })
	must(t, unix.Bind(socket, &unix.SockaddrInet4{Addr: localhost.As4()}))
	bound, err := unix.Getsockname(socket)
	must(t, err)
	return netip.AddrPortFrom(localhost, uint16(bound.(*unix.SockaddrInet4).Port)), socket
}

func (n *node) openAnchors() int {
	n.anchors.mu.Lock()
	defer n.anchors.mu.Unlock()
	return len(n.anchors.dropped) + len(n.anchors.held)
}

func (n *node) dropped(holder string) *anchor {
	n.anchors.mu.Lock()
	defer n.anchors.mu.Unlock()
	return n.anchors.dropped[holder]
}
