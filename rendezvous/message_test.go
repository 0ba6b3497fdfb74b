package rendezvous

import (
	"net/netip"
	"reflect"
	"testing"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/site"
	"p2pd/internal/vectors"
)

// examples has a message of every kind, as it would come from the node.
func examples(node string, id groupID) map[string]message {
	claimed := publish(node, Claim{Group: "job", Token: "secret", Rank: 1, Size: 2, Nonce: "n", At: time.Unix(0, 3)})
	claimed.run, claimed.site, claimed.formed = 4, "x", true
	proposed := newRoster([]string{node, "b", "b", node}, []string{"x", "", "", "x"})
	proposed.runs = []uint64{4, 5}
	named := []claim{{node: node, rank: 1, nonce: "n"}}
	gone := []*departure{{ranks: []int{0, 1}, cause: "why", orderly: true}, {ranks: []int{2}, cause: "why", lost: true}}
	return map[string]message{
		"claim":     {kind: kindClaim, name: "job", claims: []claim{claimed}, wantsAnswer: true},
		"withdraw":  {kind: kindWithdraw, name: "job", claims: named},
		"listed":    {kind: kindListed, name: "job", waiting: rankSet{5}},
		"introduce": {kind: kindIntroduce, name: "job", node: "b"},
		"refuse":    {kind: kindRefuse, name: "job", claims: named, reason: "why", culprit: proto.AtRank(2, "b")},
		"no path":   {kind: kindNoPath, name: "job", claims: named, node: "b", reason: "why"},
		"cut off":   {kind: kindCutOff, name: "job", claims: named, reason: "why", culprit: proto.AtRank(2, "b")},
		"propose":   {kind: kindPropose, name: "job", id: id, claims: named, roster: proposed},
		"accept":    {kind: kindAccept, name: "job", id: id},
		"decline":   {kind: kindDecline, name: "job", id: id, claims: named},
		"start":     {kind: kindStart, id: id},
		"abort":     {kind: kindAbort, id: id},
		"ping":      {kind: kindPing, id: id},
		"pong":      {kind: kindPong, id: id, hasGroup: true},
		"gone":      {kind: kindGone, id: id, departures: gone},
		"parted":    {kind: kindParted, id: id, wait: 3},
		"back":      {kind: kindBack, id: id, wait: 3},
		"sync":      {kind: kindSync, id: id, incarnation: 3, position: Position{Settled: 4, Attempt: 5}, departures: gone},
		"thaw":      {kind: kindThaw, id: id},
		"absent":    {kind: kindAbsent, id: id, final: true},
	}
}

func TestMessagesMatchTheirVectorsAndNoPartOfOneIsAccepted(t *testing.T) {
	for title, want := range examples("a", groupID{1, 2}) {
		encoded := vectors.Check(t, "group "+title, want.encode())
		got, err := parseMessage("a", encoded)
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Error(title, got, err)
		}
		for length := range encoded {
			if _, err := parseMessage("a", encoded[:length]); err == nil {
				t.Errorf("%s was accepted with %d of its %d bytes", title, length, len(encoded))
			}
		}
	}
}

func TestGossipMetadataMatchesItsVector(t *testing.T) {
	want := Member{Name: "a", Incarnation: 1, Addresses: []Address{{netip.MustParseAddr("192.0.2.1"), 7460, 7461}}}
	want.Site, want.Vicinity = "east", site.Vicinity{Label: 2, Distance: 3}
	want.NoRelay, want.Anchors = true, []string{"b"}
	got, err := parseMember("a", vectors.Check(t, "gossip metadata", want.meta()))
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Error(got, err)
	}
}

// FuzzMessages gives a node two messages at some point of a group's forming, or after it.
func FuzzMessages(f *testing.F) {
	begin := func(elapsed time.Duration) (*world, []*client) {
		w := newWorld(1, 2)
		w.gossip()
		clients := w.claimAll(w.hosts[0], w.hosts[1], w.hosts[0])
		w.runFor(elapsed)
		return w, clients
	}
	_, formed := begin(moment)
	for _, m := range examples("n0001", formed[0].id()) {
		for _, elapsed := range []uint8{0, 20, 255} {
			f.Add(m.encode(), m.encode(), elapsed)
		}
	}
	f.Add(Member{Addresses: []Address{{IP: loopback}}}.meta(), []byte{}, uint8(0))

	f.Fuzz(func(t *testing.T, first, second []byte, elapsed uint8) {
		_, _ = parseMember("n", first)
		w, clients := begin(time.Duration(elapsed) * 100 * time.Microsecond)
		d := w.hosts[0].daemon
		_ = d.Message(w.now, "n0001", first)
		_ = d.Message(w.now, "n0001", second)
		w.runFor(moment)
		for _, c := range clients {
			c.leave()
		}
		if len(d.claimants) > 0 {
			t.Fatalf("it keeps %v", d.claimants)
		}
	})
}
