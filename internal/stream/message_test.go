package stream

import (
	"testing"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

func TestACallMatchesItsVectorAndIsRefusedWhenCutShort(t *testing.T) {
	want := call{id(idOf(1)), identity{rank: 3, label: "python, pid 12", nonce: 9, size: 4 << 20}}
	encoded := vectors.Check(t, "stream call", want.Append(nil))
	if got, err := parseCall(encoded); err != nil || got != want {
		t.Error(got, err)
	}
	for length := range encoded {
		if _, err := parseCall(encoded[:length]); err == nil {
			t.Errorf("%d bytes were taken for all of it", length)
		}
	}
}

func TestALabelCannotSpoilATerminal(t *testing.T) {
	if got := printable("a\x1b[2J\n\xffé", proto.MaxLabel); got != "a?[2J??é" {
		t.Error(got)
	}
}
