package relay

import "testing"

func TestAWideBundleLeavesRoomForOtherPairs(t *testing.T) {
	c := Circuits{Limit: 16}
	fill := func(a, b string) (opened int) {
		for c.Open(a, b) {
			opened++
		}
		return opened
	}
	got := [...]int{fill("a", "b"), fill("b", "a"), fill("a", "c"), fill("d", "e"), fill("f", "g")}
	if got != [...]int{8, 0, 4, 4, 0} {
		t.Fatalf("the pairs got %v", got)
	}

	c.Close("b", "a")
	if fill("f", "g") != 1 || c.Len() != c.Limit {
		t.Fatal("a closed circuit did not make room for exactly one")
	}
}
