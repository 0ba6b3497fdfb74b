package collective

import (
	"reflect"
	"testing"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

func TestVersion1IsWrittenAndReadAsItWas(t *testing.T) {
	call := proto.Call{Kind: 4, Reduction: 1, Root: 3, DType: "int8", Element: 1, Size: 5, Blocks: []int64{6}}
	for title, want := range map[string]message{
		"ready":     {kind: kindReady, call: call, balance: 7, counts: []int64{8}, carried: true, payload: []byte("data"), latest: 9},
		"fail":      {kind: kindFail, failure: failure{proto.Aborted, "why"}},
		"break":     {kind: kindBreak, failure: failure{proto.PeerLost, "why"}},
		"credit":    {kind: kindCredit, transfer: firstTransfer, chunks: 8},
		"roll call": {kind: kindRollCall, counts: []int64{3, 4}},
	} {
		want.epoch, want.seq = 1, 2
		if got, err := parseMessage(vectors.Check(t, "collective "+title, want.append(nil))); err != nil || !reflect.DeepEqual(got, want) {
			t.Error(title, got, err)
		}
	}
}
