package proto

import (
	"encoding/json"
	"testing"

	"p2pd/internal/vectors"
)

func TestAGroupsRecordMatchesItsVector(t *testing.T) {
	encoded, err := json.Marshal(GroupRecord{
		JoinResult: JoinResult{Epoch: 1, Attempt: 2, Nodes: []string{"a"}}, Name: "job", Token: "secret", Nonce: []byte("n"),
		Ended: 3, Written: 4, Peers: []PeerRecord{{Rank: 5, Matched: 6, Doubtful: 7}}, Gone: []Departure{{Rank: 8, Orderly: true, Cause: "why"}},
	})
	if err != nil {
		t.Fatal(err)
	}
	vectors.Check(t, "group record", encoded[:len(encoded)-1]) // later fields come before the closing brace
}
