package rendezvous

import (
	"bytes"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
	"go.uber.org/goleak"

	"p2pd/link"
)

// memberlist's Shutdown does not wait for a probe, which ends by itself within a second.
func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/hashicorp/memberlist.(*Memberlist).probeNode"))
}

var loopback = netip.MustParseAddr("127.0.0.1")

func keys(fills ...byte) (keys [][]byte) {
	for _, fill := range fills {
		keys = append(keys, bytes.Repeat([]byte{fill}, 32))
	}
	return keys
}

// noBundles is a link.Handler for endpoints that carry only gossip.
type noBundles struct{ link.Handler }

func onLoopback(name string, seeds ...*Cluster) Config {
	config := Config{Node: name, Incarnation: uint64(time.Now().UnixNano()), Keys: keys(1), Bind: loopback}
	for _, seed := range seeds {
		config.Seeds = append(config.Seeds, fmt.Sprint("localhost:", seed.Port()))
	}
	return config
}

// start gives the node real links, and tells them of the members as a daemon does.
func start(t *testing.T, config Config) *Cluster {
	return startWith(t, config, func(*Config, *link.Endpoint) {})
}

func startWith(t *testing.T, config Config, change func(*Config, *link.Endpoint)) *Cluster {
	var c *Cluster
	links, err := link.Listen(link.Config{
		Node: config.Node, Incarnation: config.Incarnation, Keys: config.Keys, Cluster: config.Cluster, Bind: loopback,
		NoRelay: config.NoRelay, Gossip: func(conn net.Conn) { c.Adopt(conn) },
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { links.Close() })
	config.Links = links
	if config.Addresses == nil {
		config.Addresses = func(port uint16) ([]Address, error) { return []Address{{loopback, links.Port(), port}}, nil }
	}
	change(&config, links)

	c, err = Join(config)
	if err != nil {
		t.Fatal(err)
	}
	links.Start(noBundles{})
	var following sync.WaitGroup
	following.Go(func() { follow(c, links) })
	t.Cleanup(func() {
		c.Close()
		following.Wait()
	})
	return c
}

func follow(c *Cluster, links *link.Endpoint) {
	defer links.Close()
	for c.ctx.Err() == nil {
		live, _ := c.Members()
		for _, m := range live {
			if m.Name != c.config.Node {
				links.SetPeer(m.Name, []netip.AddrPort{m.Addresses[0].Link()})
				links.SetAnchors(m.Name, m.Anchors)
			}
		}
		select {
		case <-c.Changed():
		case <-c.ctx.Done():
		}
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for begun := time.Now(); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Since(begun) > time.Minute {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (c *Cluster) gossipAddress() netip.AddrPort { return netip.AddrPortFrom(loopback, c.Port()) }

func (c *Cluster) sees(other *Cluster) bool {
	live, _ := c.Members()
	return slices.ContainsFunc(live, func(m Member) bool { return m.Name == other.config.Node && m.Incarnation == other.config.Incarnation })
}

// crash ends a node with no farewell.
func (c *Cluster) crash() {
	c.closing.Do(func() {
		c.cancel()
		_ = c.list.Shutdown()
		c.tunnels.stop()
	})
}

func TestASeedMayStartAfterTheNodeThatNamesIt(t *testing.T) {
	t.Parallel()
	gone := start(t, onLoopback("a"))
	gone.Close()
	b := start(t, onLoopback("b", gone))
	await(t, "the refusal to be reported", func() bool { return strings.Contains(fmt.Sprint(b.Problems()), "connection refused") })
	config := onLoopback("a")
	config.Port = gone.Port()
	a := start(t, config)
	await(t, "the two to meet", func() bool { return a.sees(b) && b.sees(a) && len(b.Problems()) == 0 })
}

func TestANodeThatCrashedMayReturnAtANewAddress(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	b := start(t, onLoopback("b", a))
	await(t, "the two to meet", func() bool { return a.sees(b) })
	for _, stillAnswers := range []bool{false, true} {
		b.crash()
		config := onLoopback("b", a)
		if stillAnswers { // at its old address, so it is never taken for dead
			config.Port = b.Port()
			config.Addresses = func(port uint16) ([]Address, error) {
				return []Address{{IP: loopback.Next(), GossipPort: port}, {IP: loopback, GossipPort: port}}, nil
			}
		}
		b = start(t, config)
		if await(t, "the new b to replace the old", func() bool { return a.sees(b) }); len(b.Failed()) > 0 {
			t.Fatal(<-b.Failed())
		}
	}
}

func TestOfTwoLiveNodesWithOneNameTheLaterMustStop(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	b := start(t, onLoopback("b", a))
	await(t, "the two to meet", func() bool { return a.sees(b) })
	for _, name := range []string{"a", "b"} {
		later := start(t, onLoopback(name, a))
		await(t, "the conflict", func() bool { return len(later.Failed()) > 0 })
		if err := <-later.Failed(); !strings.Contains(err.Error(), fmt.Sprintf("is named %q already", name)) {
			t.Fatal(err)
		}
		if later.Close(); later.isLive("a") && later.isLive("b") {
			t.Fatal("the later node joined, and so displaced the earlier")
		}
	}
	if len(a.Failed())+len(b.Failed()) > 0 {
		t.Fatal("an earlier node was told to stop")
	}
	await(t, "the earlier nodes to be together", func() bool { return a.sees(b) && b.sees(a) })
}

func TestAnotherKeyOrClusterStaysSeparate(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	wrongKey, otherCluster := onLoopback("b", a), onLoopback("c", a)
	wrongKey.Keys, otherCluster.Cluster = keys(2), "other"
	b, c := start(t, wrongKey), start(t, otherCluster)
	await(t, "both refusals", func() bool {
		return errors.Is(errors.Join(b.Problems()...), ErrWrongKey) && strings.Contains(fmt.Sprint(c.Problems()), "another --cluster")
	})
	if a.sees(b) || a.sees(c) || b.sees(a) || c.sees(a) {
		t.Fatal("they met")
	}
}

func TestAnotherClusterWithTheSameKeyIsNotJoinedAtALostNodesAddress(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	b := start(t, onLoopback("b", a))
	await(t, "the two to meet", func() bool { return a.sees(b) })
	b.Close()
	await(t, "b to be lost", func() bool { return len(a.lostMembers()) == 1 })
	for _, name := range []string{"stranger", "b"} {
		config := onLoopback(name)
		config.Port = b.Port()
		heir := start(t, config)
		links, _ := a.config.Links.(*link.Endpoint)
		links.SetPeer("b", []netip.AddrPort{heir.gossipAddress()})
		// The joiner has merged the other's state when its call returns. The other merges only after it has answered.
		if a.rejoinSome(); name == "b" {
			await(t, "b to be joined", func() bool { return heir.sees(a) })
		} else if a.sees(heir) {
			t.Fatal("the stranger was joined")
		}
		heir.Close()
	}
}

func TestAStreamWhoseLabelCannotBeWrittenIsClosed(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	conn, err := a.transport.DialTimeout(netip.AddrPortFrom(loopback, a.Port()).String(), gossipTimeout)
	if err != nil {
		t.Fatal(err)
	}
	_ = conn.SetDeadline(time.Unix(1, 0))
	if memberlist.AddLabelHeaderToStream(conn, "p2pd:") == nil || !errors.Is(conn.Close(), net.ErrClosed) {
		t.Fatal("it was left open")
	}
}

func TestMoreAddressesThanGossipHoldsAreCutShort(t *testing.T) {
	m := Member{Name: "a", Incarnation: 7, Addresses: slices.Repeat([]Address{{netip.MustParseAddr("2001:db8::1"), 1, 2}}, 100)}
	got, err := parseMember("a", m.meta())
	if err != nil || len(m.meta()) > memberlist.MetaMaxSize || !slices.Equal(got.Addresses, m.Addresses[:18]) {
		t.Fatalf("%d addresses, %v", len(got.Addresses), err)
	}
}

func ExampleJoin() {
	join := func(name string, seeds ...string) (c *Cluster, stop func()) {
		links, err := link.Listen(link.Config{Node: name, Keys: keys(1), Bind: loopback})
		if err != nil {
			log.Fatal(err)
		}
		c, err = Join(Config{
			Node: name, Keys: keys(1), Bind: loopback, Seeds: seeds, Links: links,
			Addresses: func(port uint16) ([]Address, error) {
				return []Address{{IP: loopback, LinkPort: links.Port(), GossipPort: port}}, nil
			},
		})
		if err != nil {
			log.Fatal(err)
		}
		return c, func() {
			c.Close()
			links.Close()
		}
	}
	a, stopA := join("a")
	defer stopA()
	b, stopB := join("b", fmt.Sprint("127.0.0.1:", a.Port()))
	defer stopB()
	for range b.Changed() {
		if live, _ := b.Members(); len(live) == 2 {
			fmt.Println(live[0].Name, live[1].Name)
			break
		}
	}
	// Output: a b
}
