package simulation

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"p2pd/chunk"
	"p2pd/internal/flow"
	"p2pd/internal/weights/fetch"
)

// keeperDelay is the most that a claim or its answer takes. Answers to different nodes overtake each other.
const keeperDelay = 3 * time.Millisecond

type siteAndPiece struct{ site, piece int }

// addSites leaves a third of the worlds flat, and scatters the nodes of the others over two or three sites.
func (w *world) addSites() {
	w.weights.sites = map[string]int{}
	w.weights.importers = map[siteAndPiece]string{}
	count := 1 + w.IntN(3)
	for _, n := range w.nodes {
		w.weights.sites[n.name] = w.IntN(count)
	}
}

func (f *fetcher) isNeighbour(node string) bool {
	sites := f.world.weights.sites
	return sites[node] == sites[f.store.node.name]
}

// claim carries a round's claim to the keeper, and the answer back.
func (f *fetcher) claim(round *fetch.Round) {
	claim, due := round.NextClaim()
	if !due {
		return
	}
	w, all := f.world, &f.world.weights
	if len(claim.Avoid) > 0 {
		w.seen["claim after a neighbour failed"]++
	}

	w.after(w.within(keeperDelay), func() {
		version := fetch.Version{Pieces: len(all.version), Publisher: func(piece int) string { return all.publishers[piece] }}
		answer, err := all.chain.Direct(f.store.node.name, claim, version, f.isNeighbour)
		w.must(err)
		if f.losesClaim {
			f.losesClaim, err = false, errors.New("the answer was lost")
			w.seen["claim that failed"]++
		}
		w.after(w.within(keeperDelay), func() { round.Direct(answer, err) })
	})
}

// noteCrossing sees every chunk that is sent, and remembers a piece that enters a site which has had it already.
func (w *world) noteCrossing(from, to string, data []byte) {
	all := &w.weights
	piece := all.pieceAt(from, data)
	site := all.sites[to]
	if piece == fetch.NoPiece || all.sites[from] == site {
		return
	}
	w.seen["import"]++

	importer, imported := all.importers[siteAndPiece{site, piece}]
	isAgain := imported && importer != to || all.sites[all.publishers[piece]] == site
	if isAgain {
		w.seen["piece that crossed again"]++
	}
	if isAgain && (all.victim == "" || importer != all.victim && to != all.victim) {
		all.crossedAgain = fmt.Sprintf("piece %d crossed from %s to %s, whose site had it", piece, from, to)
	}
	all.importers[siteAndPiece{site, piece}] = to

	previous, imported := all.importers[siteAndPiece{site, piece - 1}]
	if imported && previous != to {
		w.seen["shared crossing"]++
	}
}

// pieceAt returns which piece of the version a node has in that memory, or NoPiece.
func (all *weights) pieceAt(node string, memory []byte) int {
	for _, s := range all.stores {
		if s.node.name != node || len(memory) == 0 {
			continue
		}
		for piece := range all.version {
			if &s.version.Memory(piece)[0] == &memory[0] {
				return piece
			}
		}
	}
	return fetch.NoPiece
}

// simulateCrowd has nothing but fetches, on up to more nodes than a site has importers.
func simulateCrowd(seed uint64) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0), seen: map[string]int{}}
	w.limits, w.flowLimits = chunk.Limits{Min: 4 << 10, Max: 16 << 10}, flow.DefaultLimits
	w.geography = newGeography(seed)
	w.addNodes(3 + w.IntN(12))

	calm, hasVictim := seed%3 == 0, seed%3 == 1
	w.planFetches(calm || hasVictim)
	if hasVictim {
		w.planVictim()
	} else {
		w.planLinkFaults()
	}
	w.settle()
	w.checkFetches(calm)
	if hasVictim {
		w.checkSurvivors()
	}
	w.checkNothingIsLeft()
	return w
}

// planVictim has the first node that makes claims die or freeze soon after, unless it is a publisher.
func (w *world) planVictim() {
	all := &w.weights
	w.after(time.Millisecond, func() {
		for _, s := range all.stores {
			importing := s.fetcher != nil && s.fetcher.claims && s.fetcher.state == fetching
			if all.victim != "" || !importing || slices.Contains(all.publishers, s.node.name) {
				continue
			}
			all.victim = s.node.name
			if w.oneIn(2) {
				w.after(w.within(30*time.Millisecond), func() { s.free(s.version) })
			} else {
				w.after(w.within(30*time.Millisecond), func() { s.fetcher.frozenUntil = w.now.Add(3 * freeze) })
			}
		}
		if all.victim == "" && len(w.events) > 0 {
			w.planVictim()
		}
	})
}

// checkSurvivors holds that they have all succeeded, and that only what the victim had imported has crossed again.
func (w *world) checkSurvivors() {
	for _, s := range w.weights.stores {
		if s.fetcher != nil && s.node.name != w.weights.victim && s.fetcher.state != succeeded {
			w.violate("only %s failed, but so did the fetch of %s: %v", w.weights.victim, s.node.name, s.fetcher.lastError)
		}
	}
	if w.weights.crossedAgain != "" {
		w.violate("only %s failed, but %s", w.weights.victim, w.weights.crossedAgain)
	}
}

// In these, a node waits on a neighbour that is itself waiting on the frozen node.
func TestAFrozenNodeDoesNotDiscreditThoseThatWaitOnIt(t *testing.T) {
	for _, seed := range []uint64{4276, 9568, 33553} {
		if violation := simulateCrowd(seed).violation; violation != nil {
			t.Errorf("seed %d: %v", seed, violation)
		}
	}
}

func TestEachPieceEntersASiteOnceAndFetchesOutliveTheirNeighbours(t *testing.T) {
	seen := map[string]int{}
	for seed := *first; seed < *first+*seeds; seed++ {
		w := simulateCrowd(seed)
		if w.violation != nil {
			t.Fatalf("seed %d: %v", seed, w.violation)
		}
		for what, count := range w.seen {
			seen[what] += count
		}
	}
	t.Log(seen)
	for _, what := range []string{"import", "shared crossing", "difference", "piece that crossed again", "claim after a neighbour failed", "claim that failed"} {
		if *seeds >= 100 && seen[what] == 0 {
			t.Errorf("no seed came across %q", what)
		}
	}
}
