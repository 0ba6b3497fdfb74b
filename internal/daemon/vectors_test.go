package daemon

import (
	"encoding/json"
	"testing"

	"p2pd/internal/collective"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/internal/vectors"
)

func TestVersion1IsWrittenAsItWas(t *testing.T) {
	gone := []proto.Departure{{Rank: 8, Orderly: true, Cause: "why"}}
	for name, value := range map[string]any{
		"restart notice": notice{"sync", 1, 2, 3, collective.Position{Settled: 4, Announced: 5, Open: 6}, 7, gone},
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
	records := trace.Append(nil, trace.Record{Kind: 1, Operation: 2, Code: 3, Flags: 4, Track: 5, Submitted: 6, Started: 7, Ended: 8, Waited: 9, Number: 10, Seq: 11, Bytes: 12, Tag: 13, Peer: 14})
	vectors.Check(t, "query", query{topicRecords, 1, "why", []byte("{}"), records}.encode())
	vectors.Check(t, "services", []byte{forTransfers, forGroups, forCollectives, forQueries, forRestarts})
}
