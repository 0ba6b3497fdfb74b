package rendezvous

import (
	"net/netip"
	"reflect"
	"testing"

	"p2pd/internal/vectors"
)

func TestVersion1IsWrittenAndReadAsItWas(t *testing.T) {
	attempt := roster{round: round{1, 2}}
	claimed := publish("a", Claim{Group: "job", Token: "secret", Rank: 1, Size: 2, Nonce: "n"})
	claimed.at = 3
	for title, want := range map[string]note{
		"claim":   {kind: noteClaim, claim: claimed},
		"refuse":  {kind: noteRefuse, claim: claim{rank: 1, nonce: "n"}, reason: "why"},
		"propose": {kind: notePropose, roster: *newRoster([]claim{{node: "a", nonce: "m"}, {node: "b", nonce: "n"}}, 2)},
		"accept":  {kind: noteAccept, roster: attempt},
		"gone":    {kind: noteGone, roster: attempt, claim: claim{rank: 1}, orderly: true, reason: "why"},
	} {
		want.group, want.node = "job", "a"
		if got, err := parseNote("a", vectors.Check(t, "group "+title, want.encode())); err != nil || !reflect.DeepEqual(got, want) {
			t.Error(title, got, err)
		}
	}
	want := Member{Name: "a", Incarnation: 1, Addresses: []Address{{netip.MustParseAddr("192.0.2.1"), 7460, 7461}}}
	if got, err := parseMember("a", vectors.Check(t, "gossip metadata", want.meta())); err != nil || !reflect.DeepEqual(got, want) {
		t.Error(got, err)
	}
}
