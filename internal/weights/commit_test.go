package weights

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"
)

// cutOff is the network of a node that has lost node "ahead", whose clock is a minute ahead of its own.
type cutOff struct{ Network }

func (cutOff) Members() (live, lost []string) { return []string{"behind"}, []string{"ahead"} }
func (cutOff) Unreachable(string) error       { return errors.New("silent") }

func (cutOff) LatestClock(nodes []string) time.Time {
	if !slices.Contains(nodes, "ahead") {
		return time.Time{}
	}
	return time.Now().Add(time.Minute)
}

func TestANodeThatIsCutOffNumbersAboveAVersionOfANameThatItNeverHeardOf(t *testing.T) {
	s := New(Config{Node: "behind", Age: time.Hour}, cutOff{})
	defer s.Close()
	key := Key{Name: "m"}
	unheard := time.Now().Add(time.Minute).UnixMilli()*places + places - 1
	number := s.nextNumber(key, 0, s.canvass(context.Background(), key))
	if number <= unheard {
		t.Fatalf("it gave out %d after %d", number, unheard)
	}
}
