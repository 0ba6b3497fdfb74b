package collective

import (
	"reflect"
	"testing"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

func TestMessagesMatchTheirVectors(t *testing.T) {
	call := proto.Call{Kind: 4, Reduction: 1, Root: 3, DType: "int8", Element: 1, Size: 5, Blocks: []int64{6}}
	for title, want := range map[string]message{
		"vote":      {kind: kindVote, vote: vote{call: call, balance: 7, counts: []int64{8}, carried: true, payload: []byte("data"), width: 2, latest: 9, final: proto.Ranges{0, 4}, distant: true, near: []nearPair{{2, 1}}}, complete: 1},
		"progress":  {kind: kindProgress, complete: 3, wanted: 4},
		"fail":      {kind: kindFail, failure: failure{proto.Mismatch, "why", proto.AtRank(2, "b"), proto.AtRank(0, "a"), 7}},
		"break":     {kind: kindBreak, failure: failure{code: proto.PeerLost, reason: "why", culprit: proto.AtNode("b")}},
		"stop":      {kind: kindStop, failure: failure{code: proto.PeerLost, reason: "why", culprit: proto.AtNode("b")}},
		"recorded":  {kind: kindRecorded},
		"succeeded": {kind: kindSucceeded},
		"open":      {kind: kindOpen},
		"roll call": {kind: kindRollCall, vote: vote{counts: []int64{3, 4}}},
		"absent":    {kind: kindAbsent, absent: absence{count: 2, lowest: []int64{3, 4}}},
		"counts":    {kind: kindCounts, vote: vote{counts: []int64{3, 4}}},
	} {
		want.epoch, want.seq, want.attempt = 1, 2, 3
		if got, err := parseMessage(vectors.Check(t, "collective "+title, want.Append(nil))); err != nil || !reflect.DeepEqual(got, want) {
			t.Error(title, got, err)
		}
	}
}
