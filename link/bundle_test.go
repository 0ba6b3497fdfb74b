package link

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var kindsOfBundle = map[string]Config{
	"tls":   {Links: 4},
	"plain": {Links: 4, Plaintext: true},
	"quic":  {Links: 4, Transports: []Transport{QUIC}},
	"mixed": {Links: 4, Transports: []Transport{TCP, QUIC}, Plaintext: true},
}

func TestBothEndsDialAtOnceAndGetOneBundle(t *testing.T) {
	for name, config := range kindsOfBundle {
		t.Run(name, func(t *testing.T) {
			a, b := startPair(t, config)
			long := bytes.Repeat([]byte("long"), 1<<20)
			a.Send("b", long)
			b.Send("a", []byte("from b"))
			forth, back := a.begin(b, 50), b.begin(a, 50)
			forth()
			back()
			if !bytes.Equal(next(t, b.messages), long) || string(next(t, a.messages)) != "from b" {
				t.Fatal("a message arrived changed")
			}
			await(t, "one control link and four data links each way", func() bool {
				a.begin(b, 4)()
				b.begin(a, 4)()
				return len(a.Links()) == 9 && len(b.Links()) == 9 && a.count(Outgoing) == 4 && b.count(Outgoing) == 4
			})
			transports := map[Transport]bool{}
			for i, l := range a.Links() {
				transports[l.Transport] = true
				if l.Tag != b.Links()[i].Tag || l.Encrypted == (config.Plaintext && l.Role != Control && l.Transport == TCP) {
					t.Errorf("link %+v does not match %+v, or its settings", l, b.Links()[i])
				}
			}
			if len(transports) != max(1, len(config.Transports)) {
				t.Errorf("the bundle uses %v", slices.Collect(maps.Keys(transports)))
			}
		})
	}
}

func TestOneEndAloneCannotTurnEncryptionOff(t *testing.T) {
	a, b := startNode(t, "a", Config{Plaintext: true}), startNode(t, "b", Config{})
	a.SetPeer("b", []netip.AddrPort{b.address()})
	b.SetPeer("a", []netip.AddrPort{a.address()})
	a.begin(b, 4)()
	b.begin(a, 4)()
	if i := slices.IndexFunc(a.Links(), func(l Info) bool { return !l.Encrypted }); i >= 0 {
		t.Fatalf("%+v is plain", a.Links()[i])
	}
}

// Each handshake is finished by hand, so that the order in which the acceptor sees them is exact.
func TestLinksAcceptedInEveryOrderAndTwiceMakeTheSameBundle(t *testing.T) {
	type dialled struct {
		tag        int
		generation uint64
	}
	links := []dialled{{controlTag, 1}, {1, 1}, {1, 2}, {3, 1}, {3, 1}}
	var permute func(order, rest []dialled)
	permute = func(order, rest []dialled) {
		for i := range rest {
			permute(append(slices.Clone(order), rest[i]), slices.Delete(slices.Clone(rest), i, i+1))
		}
		if len(rest) > 0 {
			return
		}
		t.Run(fmt.Sprint(order), func(t *testing.T) {
			a, b := startPair(t, Config{Links: 2})
			p := &path{route: route{transport: TCP, nic: "lo", local: localhost, remote: b.address()}}
			own := a.bundleFor(a.lockPeer("b"))
			own.paths, own.lastPut, own.sending = paths{all: []*path{p}, surveyed: time.Now()}, time.Now().Add(time.Hour), true
			own.demand, p.dialing = 2, 2 // so that it dials none of its own
			own.peer.mu.Unlock()
			for _, l := range order {
				own.dial(p, l.tag, l.generation)
				await(t, "the acceptor to place the link", func() bool { return b.generationOf(l.tag) >= l.generation })
			}
			a.begin(b, 6)()
			for _, n := range []*node{a, b} {
				if got := fmt.Sprint(len(n.Links()), n.generationOf(0), n.generationOf(1), n.generationOf(3)); got != "3 1 2 1" {
					t.Fatalf("%s has links and generations %s", n.config.Node, got)
				}
			}
		})
	}
	permute(nil, links)
}

func (n *node) generationOf(tag int) (generation uint64) {
	n.eachBundle(func(b *bundle) {
		if l := b.links[tag]; l != nil {
			generation = l.generation
		}
	})
	return generation
}

func TestDelayedLinksJoinATransferThatIsUnderWay(t *testing.T) {
	a, b := startPair(t, Config{Links: 4})
	late := make(chan struct{})
	(&proxy{admit: func(i int) {
		if i > 1 { // after the control link and one data link
			<-late
		}
	}}).between(a, b)
	a.Send("b", []byte("first"))
	next(t, b.messages)
	a.begin(b, 10)()
	finish := a.begin(b, 100)
	close(late)
	finish()
	await(t, "all four links", func() bool { a.begin(b, 4)(); return b.count(Incoming) == 4 })
}

func TestResetsLoseAndRepeatNothing(t *testing.T) {
	for _, config := range []Config{kindsOfBundle["tls"], kindsOfBundle["plain"]} {
		a, b := startPair(t, config)
		var carried, resets atomic.Int64
		p := &proxy{}
		p.alter = func(piece []byte) {
			if carried.Add(int64(len(piece))) > 3e6 && resets.Load() < 4 {
				carried.Store(0)
				resets.Add(1)
				p.resetAll()
			}
		}
		p.between(a, b)
		finish := a.begin(b, 200)
		for i := range 300 {
			a.Send("b", fmt.Append(bytes.Repeat([]byte(" "), 20_000), i))
			a.Flush("b")
		}
		for i := range 300 {
			if got := strings.TrimSpace(string(next(t, b.messages))); got != fmt.Sprint(i) {
				t.Fatalf("message %d is %q", i, got)
			}
		}
		if finish(); resets.Load() != 4 {
			t.Fatalf("there were %d resets", resets.Load())
		}
	}
}

func TestCorruptedPlainTextIsSentAgain(t *testing.T) {
	a, b := startPair(t, kindsOfBundle["plain"])
	var flips atomic.Int64
	(&proxy{alter: func(piece []byte) {
		if len(piece) > 10_000 && flips.Add(1) <= 3 {
			piece[len(piece)/2] ^= 1
		}
	}}).between(a, b)
	if a.begin(b, 30)(); flips.Load() < 3 {
		t.Fatal("nothing was corrupted")
	}
}

// The race detector holds the promise here: a link that touched the memory afterwards would race with clear.
func TestMemoryComesBackAtOnceFromAStalledLink(t *testing.T) {
	for _, plain := range []bool{false, true} {
		a, b := startPair(t, Config{Links: 1, Plaintext: plain})
		stalled, resume := make(chan struct{}), make(chan struct{})
		var carried atomic.Int64
		stall := sync.OnceFunc(func() { close(stalled); <-resume })
		(&proxy{alter: func(piece []byte) {
			if carried.Add(int64(len(piece))) > 200_000 {
				stall()
			}
		}}).between(a, b)
		source, target, key := bytes.Repeat([]byte{7}, 8<<20), make([]byte, 8<<20), Key{Flow: 99}
		b.Expect("a", key, target)
		a.Put("b", Chunk{Key: key, Data: source})
		next(t, stalled)
		a.Recall("b", key)
		b.Revoke("a", key)
		clear(source)
		clear(target)
		close(resume)
		if a.begin(b, 3)(); slices.Max(target) != 0 {
			t.Fatal("the rest of the chunk was written after its memory had been taken back")
		}
	}
}

func TestIdleLinksCloseAndComeBack(t *testing.T) {
	t.Parallel()
	a, b := startPair(t, Config{Idle: 50 * time.Millisecond})
	a.Send("b", []byte("one"))
	a.begin(b, 20)()
	await(t, "every link to close", func() bool { return len(a.Links())+len(b.Links()) == 0 })
	a.Send("b", []byte("two"))
	if a.begin(b, 20)(); string(next(t, b.messages))+string(next(t, b.messages)) != "onetwo" {
		t.Fatal("the control stream did not go on where it had stopped")
	}
}

func TestAPeerThatIsLostIsNamedWithTheCause(t *testing.T) {
	config := Config{Grace: time.Second}
	cases := map[string]struct {
		spoil func(a, b *node)
		cause string
	}{
		"dead": {func(_, b *node) { b.Close() }, "its daemon is not running"},
		"restarted": {func(a, b *node) {
			b.Close()
			startNode(a.t, "b", Config{Port: b.Port()})
		}, "has restarted"},
		"wrong key": {func(a, b *node) {
			b.Close()
			startNode(a.t, "b", Config{Port: b.Port(), Keys: [][]byte{bytes.Repeat([]byte{2}, keySize)}})
		}, errWrongKey.Error()},
		"another cluster": {func(a, b *node) {
			b.Close()
			startNode(a.t, "b", Config{Port: b.Port(), Cluster: "other"})
		}, errWrongKey.Error()},
		"another node": {func(a, b *node) {
			b.Close()
			startNode(a.t, "c", Config{Port: b.Port()})
		}, `belongs to node "c"`},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b := startPair(t, config)
			a.Watch("b", true)
			a.Send("b", []byte("hello"))
			next(t, b.messages)
			c.spoil(a, b)
			if cause := next(t, a.down); !strings.Contains(cause.Error(), c.cause) {
				t.Fatalf("the cause is %q", cause)
			}
		})
	}
}

func TestTheEndThatForgotABundleMakesTheOtherDropIt(t *testing.T) {
	a, b := startPair(t, Config{})
	a.Send("b", []byte("first"))
	next(t, b.messages)
	var old *bundle
	a.ifOpen("b", func(b *bundle) { old = b })
	old.fail(errors.New("given up"))
	_ = next(t, a.down)
	a.Send("b", []byte("second"))
	cause := next(t, b.down)
	explained := errors.Is(cause, errBundleGone) && strings.Contains(cause.Error(), "given up")
	if !explained || string(next(t, b.messages)) != "second" {
		t.Fatalf("the cause is %v, or the message was lost", cause)
	}
}
