package rendezvous

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/memberlist"
)

func TestANodeKnowsWhetherItHasMetItsSeeds(t *testing.T) {
	t.Parallel()
	first := start(t, onLoopback("a"))
	if err := first.Unmet(); err != nil {
		t.Fatal("with no seeds:", err)
	}
	first.Close()

	b := start(t, onLoopback("b", first))
	await(t, "the cause", func() bool { return strings.Contains(fmt.Sprint(b.Unmet()), "connection refused") })

	config := onLoopback("a", first)
	config.Port = first.Port()
	again := start(t, config)
	await(t, "the two to meet", func() bool { return b.sees(again) })
	again.Close()
	await(t, "the seed to be missed", func() bool { return len(b.Problems()) > 0 })
	if err := b.Unmet(); err != nil {
		t.Fatal("after it had met one:", err)
	}

	b.Close()
	ownSeed := start(t, config)
	await(t, "a node to find that it is its only seed", func() bool { return ownSeed.Unmet() == nil })
}

func TestAMemberWhosePingComesFromAnotherRunIsJoinedAgain(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	b := start(t, onLoopback("b", a))
	await(t, "the two to meet", func() bool { return b.sees(a) })
	b.crash()

	// With no seeds, and in its old place, it is missed by nobody.
	config := onLoopback("b")
	config.Port = b.Port()
	nextRun := start(t, config)
	delegate{a}.NotifyPingComplete(&memberlist.Node{Name: "b"}, 0, delegate{nextRun}.AckPayload())
	await(t, "the member to be joined", func() bool { return nextRun.sees(a) })
}

// trySeeds spares a test the wait for the next rounds. It makes two, since one that finds members settles nothing.
func (c *Cluster) trySeeds() {
	for range 2 {
		for _, s := range c.seeds {
			c.recordSeed(s, c.joinSeed(s))
		}
	}
}

func withKeys(config Config, fills ...byte) Config {
	config.Keys = keys(fills...)
	return config
}

func TestNodesThatStartBeforeTheirSeedDoNotOutrankIt(t *testing.T) {
	t.Parallel()
	gone := start(t, onLoopback("a"))
	gone.Close()
	b := start(t, withKeys(onLoopback("b", gone), 2))
	b.trySeeds()
	c := start(t, withKeys(onLoopback("c", gone, b), 2))
	c.trySeeds()
	if err := cmp.Or(b.Disputed(), c.Disputed()); err != nil {
		t.Fatal("while their seed is only down:", err)
	}

	config := onLoopback("a")
	config.Port = gone.Port()
	a := start(t, config)
	for _, late := range []*Cluster{b, c} {
		late.trySeeds()
		if err := late.Disputed(); !errors.Is(err, ErrWrongKey) {
			t.Errorf("%s, whose seed refuses it: %v", late.config.Node, err)
		}
	}
	if err := a.Disputed(); err != nil {
		t.Error("the seed:", err)
	}
}

func TestNodesThatNameOnlyEachOtherAreEstablished(t *testing.T) {
	t.Parallel()
	gone := start(t, onLoopback("a"))
	gone.Close()
	b := start(t, onLoopback("b", gone))
	b.trySeeds()
	config := onLoopback("a", b)
	config.Port = gone.Port()
	a := start(t, config)
	a.trySeeds()
	b.trySeeds()

	a.Close()
	start(t, withKeys(config, 2))
	await(t, "the refusal", func() bool {
		b.trySeeds()
		return errors.Is(errors.Join(b.Problems()...), ErrWrongKey)
	})
	if err := b.Disputed(); err != nil {
		t.Fatal(err)
	}
}

func TestARefusalEndsOnceAMemberHasTheNewKeyToo(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	b := start(t, onLoopback("b", a))
	b.trySeeds()
	if err := b.SetKeys(keys(2)); err != nil {
		t.Fatal(err)
	}
	b.trySeeds()
	if err := b.Disputed(); !errors.Is(err, ErrWrongKey) {
		t.Fatal("while it alone has the new key:", err)
	}

	if err := a.SetKeys(keys(2)); err != nil {
		t.Fatal(err)
	}
	b.trySeeds()
	if err := b.Disputed(); err != nil {
		t.Fatal(err)
	}
}

func TestARoundUnderTheOldKeyDoesNotVouchForTheNew(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	b := start(t, onLoopback("b", a))
	b.trySeeds()

	underWay := b.joinSeed(b.seeds[0])
	if err := b.SetKeys(keys(2)); err != nil {
		t.Fatal(err)
	}
	b.recordSeed(b.seeds[0], underWay)
	b.trySeeds()
	if err := b.Disputed(); !errors.Is(err, ErrWrongKey) {
		t.Fatal("with a key that its seed refuses:", err)
	}
}

func TestASyncUnderTheOldKeyDoesNotVouchForTheNew(t *testing.T) {
	t.Parallel()
	a := start(t, onLoopback("a"))
	b := start(t, onLoopback("b", a))
	b.trySeeds()

	underWay := delegate{a}.LocalState(false)
	if err := b.SetKeys(keys(2)); err != nil {
		t.Fatal(err)
	}
	delegate{b}.MergeRemoteState(underWay, false)
	b.trySeeds()
	if err := b.Disputed(); !errors.Is(err, ErrWrongKey) {
		t.Fatal("with a key that its seed refuses:", err)
	}
}
