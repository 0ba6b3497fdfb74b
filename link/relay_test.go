package link

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// startParted starts two nodes that know no address of each other's.
func startParted(t *testing.T, config Config) (a, b *node) {
	a, b = startNode(t, "a", config), startNode(t, "b", config)
	a.SetPeer("b", nil)
	b.SetPeer("a", nil)
	return a, b
}

// startMember starts a node that can dial the others, and be dialled by them.
func startMember(t *testing.T, name string, config Config, others ...*node) *node {
	m := startNode(t, name, config)
	for _, other := range others {
		m.SetPeer(other.config.Node, []netip.AddrPort{other.address()})
		other.SetPeer(name, []netip.AddrPort{m.address()})
	}
	return m
}

// relaysOf lists the relays of a node's links in a role. A link that has none counts as "".
func (n *node) relaysOf(role Role) (relays []string) {
	for _, l := range n.Links() {
		if l.Role == role {
			relays = append(relays, l.Relay)
		}
	}
	slices.Sort(relays)
	return slices.Compact(relays)
}

func (n *node) exchange(with *node) {
	n.t.Helper()
	n.Send(with.config.Node, []byte("ping"))
	next(n.t, with.messages)
	with.Send(n.config.Node, []byte("pong"))
	next(n.t, n.messages)
}

func TestARelaySeesOnlySealedBytesEvenIfAllAllowPlainText(t *testing.T) {
	t.Parallel()
	config := Config{Plaintext: true, Compress: Off, Links: 1}
	a, b := startParted(t, config)
	r := startMember(t, "r", config, a, b)
	secret := bytes.Repeat([]byte("a secret"), testChunk/8)
	var leaked atomic.Bool
	tap := proxy{alter: func(piece []byte) { leaked.CompareAndSwap(false, bytes.Contains(piece, secret[:8])) }}
	tap.between(r, b)

	got := make([]byte, len(secret))
	b.Expect("a", Key{}, got)
	a.Put("b", Chunk{Data: secret})
	next(t, b.landed)
	a.Send("b", secret)
	next(t, b.messages)
	b.begin(a, 4)()

	counts := r.Relaying()
	if leaked.Load() || !bytes.Equal(got, secret) {
		t.Error("the chunk passed in plain text, or was changed")
	}
	if counts.Bytes < 6*testChunk || counts.Connections < 3 || len(counts.Pairs) != 2 || r.refused.Load()+b.refused.Load() > 0 {
		t.Errorf("the relay counts %+v, and %d handshakes failed", counts, r.refused.Load()+b.refused.Load())
	}

	must(t, a.Close())
	await(t, "the circuits to end", func() bool { return r.Relaying().Connections == 0 })
}

func TestARelayThatIsLostInMidTransferIsReplaced(t *testing.T) {
	t.Parallel()
	for _, fault := range []string{"closed", "silent"} {
		for _, spare := range []string{"in use", "not yet known"} {
			t.Run(fault+", with a spare that is "+spare, func(t *testing.T) {
				t.Parallel()
				a, b := startParted(t, Config{Links: 4})
				r := startMember(t, "r", Config{}, a, b)
				var holding sync.RWMutex
				wire := proxy{alter: func([]byte) { holding.RLock(); defer holding.RUnlock() }}
				wire.between(a, r)

				want := []string{"r"}
				if spare == "in use" {
					want = append(want, startMember(t, "s", Config{}, a, b).config.Node)
				}
				await(t, "links through each relay", func() bool {
					a.begin(b, 8)()
					return slices.Equal(a.relaysOf(Outgoing), want)
				})

				holding.Lock()
				defer holding.Unlock()
				finish := a.begin(b, 16)
				if fault == "closed" {
					must(t, r.Close())
				}
				if spare != "in use" {
					startMember(t, "s", Config{}, a, b)
				}
				finish()
				a.exchange(b)
			})
		}
	}
}

func TestADirectPathTakesOverFromARelayAndGivesWayAgain(t *testing.T) {
	t.Parallel()
	a, b := startParted(t, Config{Links: 2})
	r := startMember(t, "r", Config{}, a, b)
	through := func(relay string) {
		t.Helper()
		await(t, fmt.Sprintf("every link to have the relay %q", relay), func() bool {
			a.begin(b, 2)()
			return slices.Equal(a.relaysOf(Outgoing), []string{relay}) && slices.Equal(a.relaysOf(Control), []string{relay})
		})
	}
	through("r")

	var wire proxy
	wire.between(a, b)
	through("")
	await(t, "the relay to be idle", func() bool { return r.Relaying().Connections == 0 })

	a.SetPeer("b", nil)
	wire.resetAll()
	through("r")
}

func TestASideConnectionFindsARelay(t *testing.T) {
	t.Parallel()
	a, b := startParted(t, Config{})
	startMember(t, "r", Config{}, a, b)
	near, err := a.Dial(t.Context(), "b")
	must(t, err)
	_, err = near.Write([]byte("hello"))
	must(t, errors.Join(err, near.Close()))

	far, from, err := b.Accept(t.Context())
	must(t, err)
	defer far.Close()
	got, _ := io.ReadAll(far)
	if string(got) != "hello" || from != "a" {
		t.Fatalf("%q came from %q", got, from)
	}
}

func TestARelayRefusesWhatItShould(t *testing.T) {
	t.Parallel()
	a, b := startParted(t, Config{})
	r := startMember(t, "r", Config{}, a, b)
	startMember(t, "off", Config{NoRelay: true}, a, b)
	outsider := startNode(t, "outsider", Config{Keys: [][]byte{bytes.Repeat([]byte{2}, keySize)}})
	outsider.SetPeer("r", []netip.AddrPort{r.address()})
	refused := func(asker *node, relay, target, reason string) {
		t.Helper()
		_, err := asker.openLeg(t.Context(), relay, target)
		if err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("through %s to %s: got %v, want %q", relay, target, err, reason)
		}
	}

	refused(outsider, "r", "b", errWrongKey.Error())
	refused(a, "off", "b", "does not relay")
	refused(a, "r", b.address().String(), "knows no member")
	refused(a, "r", "a", "between two other nodes")

	// A node that has only said hello has thereby given addresses, and is no member.
	visitor := startNode(t, "visitor", Config{})
	visitor.Advertise([]netip.AddrPort{visitor.address()})
	visitor.SetPeer("r", []netip.AddrPort{r.address()})
	must(t, visitor.check(t.Context(), "r", tunnelTier))
	refused(a, "r", "visitor", "knows no member")

	r.relaying.mu.Lock()
	r.relaying.room.Limit = 1
	r.relaying.mu.Unlock()
	leg, err := a.openLeg(t.Context(), "r", "b")
	must(t, err)
	defer leg.Close()
	refused(a, "r", "b", "limit of relayed connections")
	if counts := r.Relaying(); counts.Refused != 4 || counts.Connections != 1 {
		t.Errorf("the relay counts %+v", counts)
	}
}

func TestADeadPeerCostsFewAsksAndKeepsItsOwnError(t *testing.T) {
	t.Parallel()
	a, b := startPair(t, Config{Grace: restartAllowance + time.Second})
	var members []*node
	for i := range 6 {
		members = append(members, startMember(t, fmt.Sprint("m", i), Config{}, a, b))
	}
	a.exchange(b)
	must(t, b.Close())

	a.Send("b", []byte("anybody there?"))
	cause := next(t, a.down)
	var asks int64
	for _, m := range members {
		asks += m.Relaying().Refused
	}
	if asks > 3 || !strings.Contains(cause.Error(), "its daemon is not running") {
		t.Fatalf("after %d asks, the cause is: %v", asks, cause)
	}
}

func TestTheErrorForARelayedPeerIsWhatItsRelaySees(t *testing.T) {
	t.Parallel()
	a, b := startParted(t, Config{Grace: 2 * time.Second})
	startMember(t, "r", Config{}, a, b)
	a.exchange(b)
	must(t, b.Close())

	a.Send("b", []byte("anybody there?"))
	cause := next(t, a.down).Error()
	if !strings.Contains(cause, `through node "r"`) || !strings.Contains(cause, "connection refused") {
		t.Fatal(cause)
	}
}

func TestHiddenNodesMeetAtTheOneMemberThatCanBeDialledAlsoAfterARestart(t *testing.T) {
	t.Parallel()
	members := newCluster(t, Config{})
	members.add("public")
	for i := range 8 {
		members.add(fmt.Sprint("hidden", i), closedPort(t))
	}
	hidden := silentPort(t)
	a, b := members.add("a", silentPort(t)), members.add("b", hidden)
	members.awaitHolders("a", "public")
	members.awaitHolders("b", "public")

	a.begin(b, 8)()
	b.begin(a, 8)()
	if reach := a.Reach("b"); reach.Kind != Relayed || !slices.Equal(reach.Relays, []string{"public"}) {
		t.Fatalf("%+v", reach)
	}

	must(t, b.Close())
	a.Watch("b", true)
	b = members.add("b", hidden)
	if cause := next(t, a.down); !errors.Is(cause, ErrRestarted) {
		t.Fatal(cause)
	}
	a.exchange(b)
}
