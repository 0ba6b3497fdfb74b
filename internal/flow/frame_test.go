package flow

import (
	"reflect"
	"testing"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

var examples = map[string]frame{
	"message":   {kind: kindMessage, user: Collectives, body: []byte("body")},
	"offer":     {kind: kindOffer, flow: 2, user: Messages, chunks: 3, body: []byte("body")},
	"request":   {kind: kindRequest, flow: 3, user: Weights, chunks: 16, body: []byte("body")},
	"credit":    {kind: kindCredit, flow: 2, chunks: 8},
	"blocked":   {kind: kindBlocked, flow: 2, chunks: 9},
	"withdraw":  {kind: kindWithdraw, flow: 2, outcome: Outcome{proto.TimedOut, "why"}},
	"outcome":   {kind: kindOutcome, flow: 2, outcome: Outcome{proto.Mismatch, "why"}},
	"to sink":   {kind: kindToSink, flow: 3, body: []byte("body")},
	"to source": {kind: kindToSource, flow: 3, body: []byte("body")},
}

func TestFramesMatchTheirVectorsAndAreRefusedWhenCutShort(t *testing.T) {
	for title, want := range examples {
		encoded := vectors.Check(t, "flow "+title, want.append(nil))
		got, err := parseFrame(encoded)
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Error(title, got, err)
		}
		for length := range encoded {
			if _, err := parseFrame(encoded[:length]); err == nil {
				t.Errorf("%d bytes of %s were taken for all of it", length, title)
			}
		}
	}
}

func TestAFlowCannotBeOpenedUnderTheOtherNodesNumber(t *testing.T) {
	for _, f := range []frame{{kind: kindOffer, flow: 3, user: Messages}, {kind: kindRequest, flow: 2, user: Weights}} {
		if _, err := parseFrame(f.append(nil)); err == nil {
			t.Errorf("%+v was taken", f)
		}
	}
}
