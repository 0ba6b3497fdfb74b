package transfer

import (
	"reflect"
	"testing"

	"p2pd/chunk"
	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

func TestVersion1IsWrittenAndReadAsItWas(t *testing.T) {
	for title, want := range map[string]message{
		"offer":    {kind: kindOffer, tag: -5, plan: chunk.Plan{Size: 4, Count: 1}, window: 6, inline: true, doubtful: true, meta: []byte("meta"), data: []byte("data")},
		"want":     {kind: kindWant, window: 6},
		"withdraw": {kind: kindWithdraw, code: proto.TimedOut, reason: "why"},
		"credit":   {kind: kindCredit, transfer: 7, chunks: 8},
		"outcome":  {kind: kindOutcome, code: proto.Mismatch, reason: "why"},
		"sever":    {kind: kindSever, reason: "why"},
	} {
		want.name = name{1, 2, 3, 4}
		if got, err := parseMessage(vectors.Check(t, "transfer "+title, want.append(nil))); err != nil || !reflect.DeepEqual(got, want) {
			t.Error(title, got, err)
		}
	}
}
