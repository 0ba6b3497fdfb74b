package daemon

import (
	"encoding/json"
	"testing"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

func TestVersion1IsWrittenAsItWas(t *testing.T) {
	gone := []proto.Departure{{Rank: 8, Orderly: true, Cause: "why"}}
	for name, value := range map[string]any{
		"group record": proto.GroupRecord{
			JoinResult: proto.JoinResult{Epoch: 1, Attempt: 2, Nodes: []string{"a"}}, Name: "job", Token: "secret", Nonce: []byte("n"),
			Ended: 3, Written: 4, Peers: []proto.PeerRecord{{Rank: 5, Matched: 6, Doubtful: 7}}, Gone: gone,
		},
	} {
		encoded, err := json.Marshal(value)
		if err != nil {
			t.Fatal(err)
		}
		vectors.Check(t, name, encoded[:len(encoded)-1]) // later fields come before the closing brace
	}
	vectors.Check(t, "services", []byte{forTransfers, forGroups, forCollectives, forPeers, forStore})
}
