package link

import (
	"fmt"
	"net/netip"
	"testing"
)

// startOpenPair returns nodes with four links from a to b.
func startOpenPair(t *testing.T) (a, b *node) {
	a, b = startPair(t, Config{Links: 4})
	a.Open("b")
	await(t, "the links to open", func() bool { return len(a.Links()) == 5 && len(b.Links()) == 5 })
	return a, b
}

func TestOnlyAChunkThatIsWaitedForGetsAReceiptOfItsOwn(t *testing.T) {
	a, b := startOpenPair(t)
	a.begin(b, 4)()
	if frames := b.Frames(); frames["receipt"] != 0 || frames["ack"] == 0 {
		t.Fatalf("four chunks were answered with %v", frames)
	}

	a.Put("b", Chunk{Key: Key{Flow: 99}, Data: []byte("now"), Prompt: true})
	next(t, a.sent)
	if frames := b.Frames(); frames["receipt"] != 1 {
		t.Fatalf("a prompt chunk was answered with %v", frames)
	}
}

func TestReceiptsArriveNoLaterThanTheMessageThatFollowsTheirChunks(t *testing.T) {
	a, b := startOpenPair(t)
	finish := a.begin(b, 4)
	await(t, "the chunks to land", func() bool { return len(b.landed) == 4 })
	b.Send("a", []byte("all here"))
	b.Flush("a")
	next(t, a.messages)
	if len(a.sent) != 4 {
		t.Fatalf("%d chunks had been reported", len(a.sent))
	}
	finish()
}

func TestReceiptsThatAControlLinkLostAreRepeatedOnTheNext(t *testing.T) {
	a, b := startOpenPair(t)
	var control *link
	b.ifOpen("a", func(own *bundle) { control = own.controlLink })
	control.writing.Lock()
	finish := a.begin(b, 4)
	await(t, "the chunks to land", func() bool { return len(b.landed) == 4 })
	b.ifOpen("a", func(own *bundle) {
		own.takeReceipts(nil)
		own.detach(control, nil)
	})
	control.writing.Unlock()

	finish()
	await(t, "every lane to have its receipts", func() bool {
		waiting := false
		a.ifOpen("b", func(own *bundle) {
			for _, l := range own.links {
				if l.lane != nil {
					_, owed := l.lane.Waiting()
					waiting = waiting || owed
				}
			}
		})
		return !waiting
	})
	if a.count(Outgoing) != 4 {
		t.Fatalf("links were given up: %+v", a.Links())
	}
}

func TestOpenSharesAFewLinksAmongManyPeers(t *testing.T) {
	const peers = 30
	a := startNode(t, "a", Config{})
	for i := range peers {
		a.SetPeer(fmt.Sprint(i), []netip.AddrPort{startNode(t, fmt.Sprint(i), Config{}).address()})
	}
	for i := range 2 * peers {
		a.Open(fmt.Sprint(i % peers))
	}
	await(t, "the control links", func() bool { return a.count(Control) == peers })

	demand := 0
	a.eachBundle(func(b *bundle) { demand += b.demand })
	if demand > maxOpenedAhead {
		t.Fatalf("it wants %d data links", demand)
	}
}

func TestChunksCrossALinkThatTheirReceiverDialled(t *testing.T) {
	for name, config := range kindsOfBundle {
		t.Run(name, func(t *testing.T) {
			a, b := startNode(t, "a", config), startNode(t, "b", config)
			finish := a.begin(b, 20) // a knows no address of b
			var own *bundle
			b.ifOpen("a", func(found *bundle) { own = found })
			p := &path{route: route{transport: b.config.Transports[0], nic: "lo", local: localhost, remote: a.address()}}
			own.dial(p, 1, 1)
			own.dial(p, controlTag, 1)
			finish()
		})
	}
}
