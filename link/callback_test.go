package link

import (
	"errors"
	"io"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestChunksGoEitherWayWhenOnlyOneEndCanDial(t *testing.T) {
	t.Parallel()
	for _, plaintext := range []bool{false, true} {
		m := newCluster(t, Config{Links: 4, Plaintext: plaintext})
		open, hidden := m.add("open"), m.add("hidden", closedPort(t))
		m.awaitHolders("hidden", "open")

		open.begin(hidden, 20)()
		await(t, "every link", func() bool {
			open.begin(hidden, 8)()
			return open.count(Outgoing) == 4
		})
		for _, l := range slices.Concat(open.Links(), hidden.Links()) {
			if l.Role != Control && (l.Kind != Reverse || l.Encrypted == plaintext) {
				t.Errorf("there is a link %+v", l)
			}
		}
		hidden.begin(open, 20)()

		there, back := open.Reach("hidden"), hidden.Reach("open")
		if there.Kind != Reverse || there.Outbound == nil || there.Inbound != nil || back.Kind != Direct {
			t.Errorf("the reach is %+v one way, and %+v the other", there, back)
		}
	}
}

func TestFirstUseDoesNotWaitForADialThatIsDropped(t *testing.T) {
	t.Parallel()
	m := newCluster(t, Config{})
	m.add("holder")
	hidden := m.add("hidden", silentPort(t))
	m.awaitHolders("hidden", "holder")

	late := startNode(t, "late", Config{})
	late.Advertise([]netip.AddrPort{late.address()})
	late.SetPeer("holder", m.nodes["holder"].introduce().addresses)
	late.SetPeer("hidden", hidden.introduce().addresses)
	late.SetAnchors("hidden", []string{"holder"})
	late.begin(hidden, 1)()
	if reach := late.Reach("hidden"); reach.Kind != Reverse || reach.Outbound != nil {
		t.Fatalf("the chunk landed only after the direct dial had failed: %+v", reach)
	}
}

func TestACallIsPassedOnToANodeThatHoldsNoAnchor(t *testing.T) {
	t.Parallel()
	gateway, inner, outer := startNode(t, "gateway", Config{}), startNode(t, "inner", Config{}), startNode(t, "outer", Config{})
	gateway.SetPeer("inner", []netip.AddrPort{inner.address()})
	outer.SetPeer("inner", []netip.AddrPort{closedPort(t)})
	outer.Advertise([]netip.AddrPort{outer.address()})
	joined, _, err := outer.DialAddress(t.Context(), gateway.address())
	must(t, err)
	defer joined.Close()

	outer.begin(inner, 10)()
	if reach := outer.Reach("inner"); reach.Kind != Reverse {
		t.Fatalf("the reach is %+v", reach)
	}
}

func TestAnAddressThatLeadsToAnotherMemberIsNeitherUsedNorBlamed(t *testing.T) {
	t.Parallel()
	m := newCluster(t, Config{Grace: 1500 * time.Millisecond})
	open := m.add("open")
	twin := startNode(t, "twin", Config{})
	hidden := m.add("hidden", twin.address())
	m.awaitHolders("hidden", "open")
	open.begin(hidden, 10)()
	if len(twin.Links()) > 0 || len(open.Problems()) > 0 {
		t.Error(twin.Links(), open.Problems())
	}
	if cause := open.Reach("hidden").Outbound; cause == nil || cause.Cause != causeNoAddress {
		t.Error(cause)
	}

	must(t, hidden.Close())
	open.Send("hidden", []byte("anyone?"))
	if cause := next(t, open.down); strings.Contains(cause.Error(), "twin") || errors.As(cause, new(*NoPathError)) {
		t.Fatal(cause)
	}
}

func TestAHiddenNodeIsReachedAfterEitherEndRestarts(t *testing.T) {
	t.Parallel()
	m := newCluster(t, Config{})
	closed := closedPort(t)
	open, hidden := m.add("open"), m.add("hidden", closed)
	open.begin(hidden, 1)()

	must(t, hidden.Close())
	open.Send("hidden", []byte("anyone?"))
	hidden = m.add("hidden", closed)
	if cause := next(t, open.down); !errors.Is(cause, ErrRestarted) {
		t.Fatal(cause)
	}
	open.begin(hidden, 1)()

	must(t, open.Close())
	open = m.add("open")
	open.Send("hidden", []byte("back"))
	if cause := next(t, hidden.down); !errors.Is(cause, ErrRestarted) || string(next(t, hidden.messages)) != "back" {
		t.Fatal(cause)
	}
}

func TestExploringTriesTheWayBackWithNoAnchorAndNoGoBetween(t *testing.T) {
	t.Parallel()
	for _, dialable := range []bool{true, false} {
		a, b := startNode(t, "a", Config{}), startNode(t, "b", Config{})
		advertised := a.address()
		if !dialable {
			advertised = closedPort(t)
		}
		a.Advertise([]netip.AddrPort{advertised})
		a.SetPeer("b", []netip.AddrPort{b.address()})

		reach := a.Explore(t.Context(), "b")
		if reach.DialsIn != dialable || (reach.Inbound == nil) != dialable {
			t.Errorf("dialable is %v, and the reach %+v", dialable, reach)
		}
	}
}

func TestADialThatBeganBeforeATunnelWasKnownTakesIt(t *testing.T) {
	t.Parallel()
	seed, joiner := startNode(t, "seed", Config{}), startNode(t, "joiner", Config{})
	joiner.SetPeer("seed", []netip.AddrPort{silentPort(t)})
	dialled := make(chan error, 1)
	go func() { dialled <- joiner.check(t.Context(), "seed", tunnelTier) }()
	time.Sleep(connectTimeout / 4)

	joined, _, err := joiner.DialAddress(t.Context(), seed.address())
	must(t, err)
	defer joined.Close()
	must(t, next(t, dialled))
	if reach := joiner.Reach("seed"); reach.Kind != Direct || reach.Outbound != nil {
		t.Errorf("the reach is %+v", reach)
	}
}

func TestASideConnectionWorksEitherWay(t *testing.T) {
	t.Parallel()
	m := newCluster(t, Config{})
	open, hidden := m.add("open"), m.add("hidden", closedPort(t))
	m.awaitHolders("hidden", "open")
	for from, to := range map[*node]*node{open: hidden, hidden: open} {
		near, err := from.Dial(t.Context(), to.config.Node)
		must(t, err)
		far, name, err := to.Accept(t.Context())
		must(t, err)
		_, err = far.Write([]byte(name))
		must(t, errors.Join(err, far.Close()))
		if got, _ := io.ReadAll(near); string(got) != from.config.Node {
			t.Errorf("%q came", got)
		}
		must(t, near.Close())
	}

	_, _, err := open.DialAddress(t.Context(), open.address())
	if !errors.Is(err, ErrSelf) || len(open.Links()) > 0 {
		t.Fatal(err, open.Links())
	}
}

func TestATunnelIsAPathBothWaysAndIsTimedFromEndToEnd(t *testing.T) {
	t.Parallel()
	const delay = 20 * time.Millisecond
	seed, joiner := startNode(t, "seed", Config{}), startNode(t, "joiner", Config{})
	tunnel := &proxy{alter: func([]byte) { time.Sleep(delay) }}
	tunnel.between(joiner, seed)
	seed.Advertise([]netip.AddrPort{closedPort(t)})
	joiner.Advertise([]netip.AddrPort{closedPort(t)})
	joiner.SetPeer("seed", seed.introduce().addresses)

	joined, name, err := joiner.DialAddress(t.Context(), tunnel.address)
	if err != nil || name != "seed" {
		t.Fatal(name, err)
	}
	defer joined.Close()
	joiner.KeepAnchors(func([]string) {})
	await(t, "an anchor", func() bool { return seed.Reach("joiner").Kind == Reverse })
	seed.begin(joiner, 1)()
	joiner.begin(seed, 1)()
	if reach := joiner.Reach("seed"); reach.Tunnel != tunnel.address || reach.DialsIn {
		t.Errorf("the reach is %+v", reach)
	}

	for _, l := range slices.Concat(seed.Links(), joiner.Links()) {
		if l.RTT < delay {
			t.Errorf("the round trip is the first hop's: %+v", l)
		}
	}
}

func TestALinkWhoseHelloWasHeldUpTakesTheRoundTripOfTheOthers(t *testing.T) {
	t.Parallel()
	const holdUp = 100 * time.Millisecond
	a, b := startParted(t, Config{Links: 1})
	r := startMember(t, "r", Config{}, a, b)
	var loaded atomic.Bool
	wire := proxy{alter: func(piece []byte) {
		if loaded.Load() && len(piece) < 1000 {
			time.Sleep(holdUp)
		}
	}}
	wire.between(r, b)
	a.exchange(b)
	before := b.Links()[0].RTT

	loaded.Store(true)
	a.begin(b, 1)()
	for _, l := range b.Links() {
		if l.RTT > before {
			t.Errorf("the round trip was %v, and is now: %+v", before, l)
		}
	}
}

func TestADialThatIsCalledOffAsItConnectsIsNotCountedAsAStranger(t *testing.T) {
	t.Parallel()
	b := startNode(t, "b", Config{})
	c, err := dialTCP(t.Context(), routeTo(b.address(), TCP))
	must(t, err)
	defer c.Close()
	must(t, c.socket.CloseWrite())
	_, _ = io.ReadAll(c.socket) // until the acceptor has dealt with it
	if refused := b.Endpoint.Refused(); refused > 0 {
		t.Fatalf("%d handshakes failed", refused)
	}
}

func TestARouteThatLosesARaceIsNotCountedAsAStranger(t *testing.T) {
	t.Parallel()
	a, b := startPair(t, Config{})
	won, passed := make(chan struct{}), make(chan struct{})
	slow := &proxy{admit: func(int) { <-won }}
	slow.alter = func(piece []byte) {
		if len(piece) == 0 {
			close(passed)
		}
	}
	slow.between(a, b)
	a.SetPeer("b", []netip.AddrPort{slow.address, b.address()})

	side, err := a.Dial(t.Context(), "b")
	must(t, err)
	defer side.Close()
	close(won)
	next(t, passed)
	time.Sleep(50 * time.Millisecond) // for the acceptor to see the end too
	if refused := b.Endpoint.Refused(); refused > 0 {
		t.Fatalf("%d handshakes failed", refused)
	}
}
