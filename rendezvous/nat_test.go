package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"p2pd/internal/netif"
	"p2pd/internal/ports"
	"p2pd/internal/vectors"
	"p2pd/link"
)

// deadEnd returns a port that refuses TCP and swallows UDP.
func deadEnd(t *testing.T) uint16 {
	tcp, udp, err := ports.Listen(loopback, 0)
	if err != nil {
		t.Fatal(err)
	}
	tcp.Close()
	t.Cleanup(func() { udp.Close() })
	return netif.AddrOf(udp.LocalAddr()).Port()
}

func (c *Cluster) linkAddress() netip.AddrPort {
	links, _ := c.config.Links.(*link.Endpoint)
	return netip.AddrPortFrom(loopback, links.Port())
}

// behindNAT starts a node that advertises only a dead end, and relays nothing. Its seed is a forwarded link port.
func behindNAT(t *testing.T, name string, advertised uint16, seeds ...*Cluster) *Cluster {
	config := onLoopback(name)
	config.NoRelay = true
	config.Addresses = func(uint16) ([]Address, error) { return []Address{{loopback, advertised, advertised}}, nil }
	for _, seed := range seeds {
		config.Seeds = append(config.Seeds, seed.linkAddress().String())
	}
	c := start(t, config)
	links, _ := c.config.Links.(*link.Endpoint)
	links.KeepAnchors(c.SetAnchors)
	return c
}

func (c *Cluster) view(other *Cluster) Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.live[other.config.Node]
}

// awaitAck returns once another node has answered a ping in a packet, which alone carries its clock.
func (c *Cluster) awaitAck(t *testing.T, other *Cluster) {
	t.Helper()
	since := time.Now()
	await(t, "an ack from "+other.config.Node, func() bool { return c.view(other).clockRead.After(since) })
}

func TestNodesWithOneAddressAndNoUDPPingEachOtherThroughTheSeed(t *testing.T) {
	t.Parallel()
	shared := deadEnd(t)
	seed := behindNAT(t, "seed", deadEnd(t))
	a, b := behindNAT(t, "a", shared, seed), behindNAT(t, "b", shared, seed)
	await(t, "the anchors to be known", func() bool { return a.view(b).hidden() && b.view(a).hidden() })

	for _, step := range [][]byte{{1, 2}, {2, 1}, {2}} {
		for _, c := range []*Cluster{seed, a, b} {
			links, _ := c.config.Links.(*link.Endpoint)
			if err := errors.Join(links.SetKeys(keys(step...)), c.SetKeys(keys(step...))); err != nil {
				t.Fatal(err)
			}
		}
	}
	a.awaitAck(t, b)
	seed.awaitAck(t, a)
	if got := a.Entrances("seed"); len(got) != 1 || got[0].Link() != seed.linkAddress() {
		t.Error("the seed's entrances are", got)
	}

	b.Close()
	await(t, "the farewell", func() bool { return !a.isLive("b") })
}

func TestAHiddenNodesNameIsKeptFromANamesakeButNotFromItsNextRun(t *testing.T) {
	t.Parallel()
	shared := deadEnd(t)
	seed := behindNAT(t, "seed", deadEnd(t))
	a := behindNAT(t, "a", shared, seed)
	await(t, "the anchor to be known", func() bool { return seed.view(a).hidden() })

	namesake := behindNAT(t, "a", shared, seed)
	await(t, "the conflict", func() bool { return len(namesake.Failed()) > 0 })
	namesake.Close()
	if !seed.sees(a) || len(a.Failed()) > 0 {
		t.Fatal("the earlier node was displaced")
	}

	a.crash()
	nextRun := behindNAT(t, "a", shared, seed)
	await(t, "the next run to replace the last", func() bool { return seed.sees(nextRun) })
	if len(nextRun.Failed()) > 0 {
		t.Fatal(<-nextRun.Failed())
	}
}

func TestAWrongKeyOrClusterIsNamedAtTheLinkPortToo(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	wrongKey, otherCluster := withKeys(onLoopback("b"), 2), onLoopback("c")
	otherCluster.Cluster = "other"
	if err := start(t, wrongKey).enter(a.linkAddress()); !errors.Is(err, ErrWrongKey) {
		t.Error(err)
	}
	if err := start(t, otherCluster).enter(a.linkAddress()); !strings.Contains(fmt.Sprint(err), "another --cluster") {
		t.Error(err)
	}
}

func TestABareHostIsJoinedAtWhicheverPortIsOpen(t *testing.T) {
	t.Parallel()
	silent, err := net.ListenTCP("tcp", &net.TCPAddr{IP: loopback.AsSlice()})
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()
	a := start(t, onLoopback("a"))
	for i, shut := range []uint16{deadEnd(t), netif.AddrOf(silent.Addr()).Port()} {
		b := start(t, onLoopback(fmt.Sprint("b", i)))
		got := b.joinHost(loopback, []uint16{shut, a.linkAddress().Port()})
		if got.err != nil || got.at != a.linkAddress() || !b.sees(a) {
			t.Error(got)
		}
	}
}

func TestTheGossipPortTakesLinksToo(t *testing.T) {
	t.Parallel()
	a, b := start(t, onLoopback("a")), start(t, onLoopback("b"))
	node, _, err := b.config.Links.Identify(t.Context(), a.gossipAddress())
	if node != "a" {
		t.Fatal(node, err)
	}
}

// countedLinks counts the connections that gossip asks for, apart from those that DialDirect opens.
type countedLinks struct {
	Links
	dials *atomic.Int64
}

func (l countedLinks) Dial(ctx context.Context, node string) (net.Conn, error) {
	l.dials.Add(1)
	return l.Links.Dial(ctx, node)
}

func (l countedLinks) DialAddress(ctx context.Context, at netip.AddrPort) (net.Conn, string, error) {
	l.dials.Add(1)
	return l.Links.DialAddress(ctx, at)
}

func TestWhereUDPPassesGossipLeavesTheLinksAlone(t *testing.T) {
	t.Parallel()
	var dials atomic.Int64
	counting := func(config *Config, links *link.Endpoint) { config.Links = countedLinks{links, &dials} }
	a := startWith(t, onLoopback("a"), counting)
	b := startWith(t, onLoopback("b", a), counting)
	a.awaitAck(t, b)
	b.awaitAck(t, a)
	if !b.passesUDP("a") || dials.Load() > 0 {
		t.Fatal(dials.Load(), "connections")
	}
}

func TestALostNodeIsSoughtWithoutTheHelpOfOtherMembers(t *testing.T) {
	t.Parallel()
	var dials atomic.Int64
	var links *link.Endpoint
	a := startWith(t, onLoopback("a"), func(config *Config, own *link.Endpoint) { links, config.Links = own, countedLinks{own, &dials} })
	b := start(t, onLoopback("b"))
	links.SetPeer("b", []netip.AddrPort{b.linkAddress()})
	a.rejoin(b.view(b))
	if !a.sees(b) || dials.Load() > 0 {
		t.Fatal(a.sees(b), dials.Load())
	}
}

func TestARouteLeavesUDPOnlyForALostEchoAndKeepsTryingIt(t *testing.T) {
	var r route
	now, address := time.Unix(1000, 0), netip.MustParseAddrPort("192.0.2.1:7461")
	r.ask(now, 1)
	if r.expire(now.Add(echoTimeout/2)) || r.way != presumed {
		t.Fatal("it gave up early")
	}

	var waits []time.Duration
	for range 7 {
		for !r.retryIsDue(now) {
			now = now.Add(time.Second)
			r.expire(now)
		}
		waits = append(waits, now.Sub(r.asked)/time.Second)
		r.ask(now, 2)
	}
	if !slices.Equal(waits, []time.Duration{1, 2, 4, 8, 16, 30, 30}) {
		t.Fatal(waits)
	}

	if r.answered(1, address); r.way != byLinks {
		t.Fatal("an old echo counted")
	}
	if r.answered(2, address); r != (route{way: byUDP, address: address}) {
		t.Fatal(r)
	}
}

func TestAnEchoIsReturnedOnlyByItsNodeAndOnlyToAMember(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(a.gossipAddress()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()

	key, good := a.echoKeys()[0], echo{9, "a", a.gossipAddress()}
	requests := [][]byte{
		echo{1, "b", good.address}.request(key, ""),
		echo{2, "a", good.address}.request(keys(2)[0], ""),
		echo{3, "a", good.address}.request(key, "other"),
	}
	whole := echo{4, "a", good.address}.request(key, "")
	for size := range whole {
		requests = append(requests, whole[:size])
	}
	for _, request := range append(requests, good.request(key, "")) {
		if _, err := conn.Write(request); err != nil {
			t.Fatal(err)
		}
	}

	reply := make([]byte, gossipPacket)
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	n, err := conn.Read(reply)
	if errors.Is(err, os.ErrDeadlineExceeded) || !slices.Equal(reply[:n], good.encode(echoReply)) {
		t.Fatalf("the first reply is %x: %v", reply[:n], err)
	}
}

func TestEchoesAndTunnelFramesMatchTheirVectors(t *testing.T) {
	vectors.Check(t, "gossip echo", echo{1, "a", netip.MustParseAddrPort("192.0.2.1:7461")}.request(keys(1)[0], "c"))

	frame := string(vectors.Check(t, "gossip tunnel frame", tunnelFrame("a", []byte("xy"))))
	to, packet, err := readTunnelFrame(strings.NewReader(frame))
	if to != "a" || string(packet) != "xy" || err != nil {
		t.Error(to, packet, err)
	}
	for size := range len(frame) {
		if _, _, err := readTunnelFrame(strings.NewReader(frame[:size])); err == nil {
			t.Errorf("%d bytes were accepted", size)
		}
	}
}

func TestLongNamesOfHoldersLeaveRoomForAnAddress(t *testing.T) {
	long := strings.Repeat("x", maxNodeName)
	m := Member{Name: "a", Anchors: []string{long, long, long}}
	m.Addresses = slices.Repeat([]Address{{netip.MustParseAddr("2001:db8::1"), 1, 2}}, 100)
	got, err := parseMember("a", m.meta())
	if err != nil || len(got.Addresses) == 0 || !got.hidden() {
		t.Fatal(got, err)
	}
}
