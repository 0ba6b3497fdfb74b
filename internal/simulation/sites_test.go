package simulation

import (
	"math/rand/v2"
	"slices"
)

// geography is where a seed's daemons believe that they are. It has random numbers of its own, so that it moves no event.
// Its measurements are noise, which must change no result.
type geography struct {
	random *rand.Rand
	names  []string
}

// newGeography gives half of all seeds named sites, among which some nodes may have no name.
func newGeography(seed uint64) geography {
	random := rand.New(rand.NewPCG(seed, 2))
	choices := [][]string{{""}, {""}, {"east", "west"}, {"east", "west", ""}}
	return geography{random: random, names: choices[random.IntN(len(choices))]}
}

func (g geography) drawSite() string { return g.names[g.random.IntN(len(g.names))] }

func (g geography) isNear(string) bool { return g.random.IntN(2) == 0 }

// move gives a host's next daemon any site, in the jobs whose group has formed before a restart. No result may change.
func (j *job) move(h *host) {
	if j.fate == crashes || j.fate == cancels {
		h.site = j.drawSite()
	}
}

func (j *job) noteResumed(sites []string) {
	if slices.Min(sites) != slices.Max(sites) {
		j.seen["resumed across sites"]++
	}
}
