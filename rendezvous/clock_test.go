package rendezvous

import (
	"testing"
	"time"
)

func TestALostMembersClockIsStillKnown(t *testing.T) {
	t.Parallel()
	began := time.Now().Truncate(time.Millisecond)
	a := start(t, onLoopback("a"))
	b := start(t, onLoopback("b", a))
	await(t, "an answer to a ping", func() bool {
		live, _ := b.Members()
		return live[0].Name == "a" && !live[0].Clock().IsZero()
	})

	a.Close()
	await(t, "the node to be lost", func() bool { return !b.sees(a) })
	_, lost := b.Members()
	first := lost[0].Clock()
	if first.Before(began) || first.After(time.Now()) {
		t.Fatalf("it shows %v, and the test began at %v", first, began)
	}
	await(t, "its clock to go on", func() bool { return lost[0].Clock().After(first) })
}
