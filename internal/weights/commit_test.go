package weights

import (
	"errors"
	"testing"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/peer"
)

// cutOff is the network of a node that has lost node "ahead", whose clock is a minute ahead of its own.
type cutOff struct{ *testNode }

func (cutOff) Members() (live, lost []Member) {
	return []Member{{Name: "behind"}}, []Member{{Name: "ahead", Clock: time.Now().Add(time.Minute)}}
}

func (cutOff) Unreachable(string) error { return errors.New("silent") }

func TestANodeThatIsCutOffNumbersAboveAVersionOfANameThatItNeverHeardOf(t *testing.T) {
	s := New(Config{Node: "behind", Age: time.Hour}, cutOff{}, peer.NewExchange(cutOff{}), flow.New(nil, flow.DefaultLimits, 0))
	defer s.Close()
	key := Key{Name: "m"}
	unheard := time.Now().Add(time.Minute).UnixMilli()*numbersPerMillisecond + numbersPerMillisecond - 1
	number := s.nextNumber(key, 0, s.canvass(t.Context(), key))
	if number <= unheard {
		t.Fatalf("it gave out %d after %d", number, unheard)
	}
}
