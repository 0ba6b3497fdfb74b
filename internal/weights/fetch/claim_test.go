package fetch

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
)

// A node's site is the first letter of its name. Pieces 0 to 7 were published in site a, and 8 and 9 in site b.
var twoSites = Version{Pieces: 10, Publisher: func(piece int) string { return []string{"a0", "b0"}[piece/8] }}

func sameSite(node string) func(string) bool {
	return func(other string) bool { return other[0] == node[0] }
}

func chainOf(followers ...Follower) (c Chain) {
	for _, f := range followers {
		f.Claims = true
		c.Join(f, sameSite(f.Node))
	}
	return c
}

func setOf(pieces ...int) (s Set) {
	for _, piece := range pieces {
		s.add(piece)
	}
	return s
}

// expectSources claims all pieces. In want, a dot is an import.
func expectSources(t *testing.T, c Chain, asker string, quota int, want string, avoid ...string) {
	t.Helper()
	answer, err := c.Direct(asker, Claim{Pieces: []Run{{0, 10}}, Quota: quota, Avoid: avoid}, twoSites, sameSite(asker))
	var sources []string
	for _, d := range answer.Directions {
		if d.Source == "" {
			d.Source = "."
		}
		sources = append(sources, slices.Repeat([]string{d.Source}, d.Count)...)
	}
	if got := strings.Join(sources, " "); err != nil || got != want {
		t.Errorf("%s is directed to %q, %v; want %q", asker, got, err, want)
	}
}

func TestNeighboursShareTheImportsAndEachSiteHasItsOwn(t *testing.T) {
	c := chainOf(Follower{Node: "b1"}, Follower{Node: "c1"}, Follower{Node: "b2"})
	expectSources(t, c, "b2", 3, ". . .")
	expectSources(t, c, "b1", 5, "b2 b2 b2 . . . . . b0 b0")
	expectSources(t, c, "c1", 2, ". .")
	if ahead := c.Join(Follower{Node: "b3"}, sameSite("b3")); !slices.Equal(ahead, []string{"b2", "b1"}) {
		t.Errorf("b3 follows %v", ahead)
	}
}

func TestWhatANeighbourHoldsIsNotImportedWhateverItFetches(t *testing.T) {
	c := chainOf(Follower{Node: "b1", Needs: 1, Held: setOf(1, 2)}, Follower{Node: "a1", Held: setOf(3)}, Follower{Node: "b2"})
	expectSources(t, c, "b2", 2, ". b1 b1 .")
}

func TestOneSurvivorTakesOverTheImportsOfAFailedNeighbour(t *testing.T) {
	c := chainOf(Follower{Node: "b1"}, Follower{Node: "b2"}, Follower{Node: "b3"})
	expectSources(t, c, "b3", 2, ". .")
	expectSources(t, c, "b1", 2, ". .", "b3")
	expectSources(t, c, "b2", 1, "b1 b1 .")
	expectSources(t, c, "b3", 1, "b1 b1 b2 .")
}

func TestImportsOutliveARoundButNotAFetch(t *testing.T) {
	c := chainOf(Follower{Node: "b1"}, Follower{Node: "b2"})
	expectSources(t, c, "b1", 1, ".")
	c.Join(Follower{Node: "b1", Claims: true, Continues: true}, sameSite("b1"))
	expectSources(t, c, "b2", 0, "b1")
	c.Join(Follower{Node: "b1", Claims: true}, sameSite("b1"))
	expectSources(t, c, "b2", 1, ".")
}

func TestASiteIsSearchedOnceAnImporterHasComeBackWithoutItsPieces(t *testing.T) {
	c := chainOf(Follower{Node: "b1"}, Follower{Node: "b2"}, Follower{Node: "c1"})
	expectUntracked := func(asker string, want bool) {
		t.Helper()
		answer, err := c.Direct(asker, Claim{Pieces: []Run{{0, 10}}}, twoSites, sameSite(asker))
		if err != nil || answer.Untracked != want {
			t.Errorf("%s is answered %+v, %v", asker, answer, err)
		}
	}
	expectSources(t, c, "b1", 2, ". .")
	c.Join(Follower{Node: "b1", Claims: true, Held: setOf(0, 1)}, sameSite("b1"))
	expectUntracked("b1", false)

	for range 2 {
		c.Join(Follower{Node: "b1", Claims: true}, sameSite("b1"))
		expectUntracked("b1", true)
		expectUntracked("b2", true)
		expectUntracked("c1", false)
	}
	c.Join(Follower{Node: "c2"}, sameSite("c2"))
	expectUntracked("c1", true)
}

func TestANodeWithNoBaseLeavesTheImportsToOneThatGetsDifferences(t *testing.T) {
	c := chainOf(Follower{Node: "b1"}, Follower{Node: "b2", Base: 7, Needs: 1}, Follower{Node: "b3", Wants: 2})
	expectSources(t, c, "b1", 9, "b2 b2 b2 b2 b2 b2 b2 b2 b0 b0")
	expectSources(t, c, "b3", 1, ".")
}

func TestASiteHasOnlySoManyImporters(t *testing.T) {
	var followers []Follower
	for i := range maxAhead + 1 {
		followers = append(followers, Follower{Node: fmt.Sprint("c", i)})
	}
	c := chainOf(followers...)
	expectSources(t, c, "c7", 1, ".")
	expectSources(t, c, "c8", 9, "c7 c7 c7 c7 c7 c7 c7 c7 c7 c7")
}

func TestClaimsAndAnswersThatDoNotFitAreRefused(t *testing.T) {
	c := chainOf(Follower{Node: "b1"})
	for _, runs := range [][]Run{{{-1, 2}}, {{9, 2}}, {{0, 0}}, {{1, math.MaxInt}}, slices.Repeat([]Run{{0, 10}}, maxClaimed)} {
		if _, err := c.Direct("b1", Claim{Pieces: runs}, twoSites, sameSite("b1")); err == nil {
			t.Errorf("a claim of %v was answered", runs[0])
		}
	}
	if _, err := c.Direct("b2", Claim{Pieces: []Run{{0, 1}}}, twoSites, sameSite("b2")); err == nil {
		t.Error("a node that has not joined was answered")
	}
	for _, directions := range [][]Direction{nil, {{Count: -1}}, {{Count: 2}, {Count: 2}}} {
		if (Answer{Directions: directions}).fits(3) {
			t.Errorf("%v fits three pieces", directions)
		}
	}
}

func TestImportersThatShareAPathGoByWhatItCarries(t *testing.T) {
	const mib = 1 << 20
	for _, each := range []struct{ neighbours, bandwidthDelay, want int64 }{
		{0, mib, 64 * mib}, {1, 0, 2 * mib}, {7, mib, 4 * mib}, {2, 10 * mib, 40 * mib}, {2, 99 * mib, 64 * mib},
	} {
		c := &crossing{neighbours: make([]string, each.neighbours)}
		c.setWindow(measures{64 * mib, each.bandwidthDelay}, DefaultLimits)
		if c.window != each.want {
			t.Errorf("%+v: the window is %d", each, c.window)
		}
	}
}
