package rendezvous

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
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
	var asked atomic.Bool
	config := onLoopback("b", a)
	config.Identify = func(context.Context, Address) (string, uint64, error) {
		asked.Store(true)
		return "a", 0, nil
	}
	b := start(t, config)
	await(t, "the two to meet", func() bool { return b.sees(a) })

	nextRun := start(t, onLoopback("a"))
	delegate{b}.NotifyPingComplete(&memberlist.Node{Name: "a"}, 0, delegate{nextRun}.AckPayload())
	await(t, "the member to be sought", asked.Load)
}
