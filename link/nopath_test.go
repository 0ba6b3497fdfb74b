package link

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"p2pd/internal/relay"
)

// startHidden starts two nodes that nobody can dial, and a member that holds their anchors.
func startHidden(t *testing.T, config Config) (m *cluster, a, b *node) {
	m = newCluster(t, config)
	m.add("holder")
	a, b = m.add("a", closedPort(t)), m.add("b", closedPort(t))
	m.awaitHolders("a", "holder")
	m.awaitHolders("b", "holder")
	return m, a, b
}

// keepsHoping sends a message that cannot arrive yet, and waits for longer than a verdict takes.
func (n *node) keepsHoping(peer string) {
	n.t.Helper()
	n.Send(peer, []byte("anyone?"))
	select {
	case cause := <-n.down:
		n.t.Fatal(cause)
	case <-time.After(noPathDelay + time.Second):
	}
}

func TestWithNoPathABundleFailsLongBeforeItsGrace(t *testing.T) {
	t.Parallel()
	m := newCluster(t, Config{Grace: time.Hour, NoRelay: true})
	m.add("holder")
	portA, portB := closedPort(t), closedPort(t)
	a := m.add("a", portA)
	m.add("b", portB)
	m.awaitHolders("b", "holder")

	a.Send("b", []byte("anyone?"))
	cause, ok := errors.AsType[*NoPathError](next(t, a.down))
	if !ok || cause.Outbound.To != "b" || cause.Outbound.Address != portB || cause.Inbound.From != "b" || cause.Inbound.Address != portA {
		t.Fatal(cause)
	}
	_, err := a.Dial(t.Context(), "b")
	if !errors.As(err, new(*NoPathError)) {
		t.Fatal(err)
	}
	if reach := a.Explore(t.Context(), "b"); reach.Kind != "" || reach.Outbound == nil || reach.Inbound == nil {
		t.Fatalf("the reach is %+v", reach)
	}
}

func TestAFailedTryWithoutRelaysIsNoVerdict(t *testing.T) {
	t.Parallel()
	_, a, _ := startHidden(t, Config{})
	_, err := a.openLeg(t.Context(), "b", "holder")
	if !isParted(err) || a.Unreachable("b") != nil || a.Reach("b").NoPath != nil {
		t.Fatal(err, a.Unreachable("b"))
	}
}

func TestAHolderThatHasYetToHearOfThePeerIsWaitedFor(t *testing.T) {
	t.Parallel()
	m, a, b := startHidden(t, Config{})
	holder := m.nodes["holder"]
	holder.members.with(func(d *relay.Directory) { d.Remove("b") })
	a.keepsHoping("b")
	holder.SetPeer("b", b.introduce().addresses)
	next(t, b.messages)
}

func TestAHolderThatGossipHasYetToTellOfIsWaitedFor(t *testing.T) {
	t.Parallel()
	m, a, b := startHidden(t, Config{})
	a.members.with(func(d *relay.Directory) { d.Remove("holder") })
	a.keepsHoping("b")
	a.SetPeer("holder", []netip.AddrPort{m.nodes["holder"].address()})
	next(t, b.messages)
}

func TestTheOnlyRelayIsWaitedForWhileItRestarts(t *testing.T) {
	t.Parallel()
	for name, live := range map[string]bool{"before gossip notices": true, "after": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, a, b := startHidden(t, Config{NoRelay: true})
			a.SetPeer("r", []netip.AddrPort{closedPort(t)})
			a.SetRelay("r", true, live)
			a.keepsHoping("b")

			startMember(t, "r", Config{}, a, b)
			a.SetRelay("r", true, true)
			next(t, b.messages)
		})
	}
}

func TestAPeerThatHasBeenReachedGetsItsGraceBeforeAVerdict(t *testing.T) {
	t.Parallel()
	const grace = time.Second
	_, a, b := startHidden(t, Config{NoRelay: true, Grace: grace})

	// Once, b gets through.
	b.SetPeer("a", []netip.AddrPort{a.address()})
	must(t, b.check(t.Context(), "a", tunnelTier))
	b.SetPeer("a", a.introduce().addresses)

	start := time.Now()
	await(t, "the verdict", func() bool { return a.Explore(t.Context(), "b").NoPath != nil })
	if took := time.Since(start); took < grace {
		t.Fatalf("it came after %v", took)
	}
}

func TestMembersThatAreHiddenTooAreRuledOut(t *testing.T) {
	t.Parallel()
	m, a, _ := startHidden(t, Config{Grace: time.Hour, NoRelay: true})
	m.add("c", closedPort(t))
	m.awaitHolders("c", "holder")
	a.Send("b", []byte("anyone?"))
	cause, ok := errors.AsType[*NoPathError](next(t, a.down))
	if !ok || !strings.Contains(cause.Error(), `through node "holder"`) || a.Reach("c").NoPath != nil {
		t.Fatal(cause, a.Reach("c").NoPath)
	}
}
