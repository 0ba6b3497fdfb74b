package collective

// A node keeps its votes for a carried collective until that is stable, for a neighbour whose daemon ends before its
// ranks have the result. If its own daemon ends, the next makes them again from the inputs that the clients have kept.

import (
	"slices"
	"sort"
)

// maxKeptBytes bounds the votes that a group keeps, with the inputs that its clients do. Past it, no more are cast.
// It is enough for two round trips of the largest payloads.
const maxKeptBytes = 4 << 20

// keptVotes is what this node said, by edge, of a carried collective that has succeeded here.
type keptVotes struct {
	seq   uint64
	said  []vote
	bytes int
}

func (r *run) keepVotes() {
	g := r.group
	clear(r.heard)
	kept := keptVotes{seq: r.seq, said: r.said, bytes: runCost}
	for _, said := range r.said {
		kept.bytes += neighborCost + len(said.payload) + 8*len(said.counts)
	}
	for _, c := range r.calls {
		kept.bytes += c.inlineBytes()
		c.rank.kept = max(c.rank.kept, r.seq)
	}
	at, _ := g.findKept(r.seq)
	g.kept = slices.Insert(g.kept, at, kept)
	g.keptBytes += kept.bytes
}

func (g *group) findKept(seq uint64) (at int, found bool) {
	at = sort.Search(len(g.kept), func(i int) bool { return g.kept[i].seq >= seq })
	return at, at < len(g.kept) && g.kept[at].seq == seq
}

func (g *group) dropKeptVotes() {
	count := 0
	for count < len(g.kept) && g.kept[count].seq <= g.stable {
		g.keptBytes -= g.kept[count].bytes
		count++
	}
	g.kept = slices.Delete(g.kept, 0, count)
}

// keepsTooMuch reports whether votes must wait for earlier ones to become stable, and if so asks for that.
func (g *group) keepsTooMuch() bool {
	if g.keptBytes <= maxKeptBytes {
		return false
	}
	g.updateStable()
	if g.keptBytes > maxKeptBytes && g.wanted <= g.stable {
		g.wanted = g.kept[len(g.kept)-1].seq
		g.reportAfter(writeDelay)
		g.report()
	}
	return g.keptBytes > maxKeptBytes
}

// mayHaveSucceeded reports whether a rank here may have the result of a collective that has ended, and is not stable.
func (g *group) mayHaveSucceeded(seq uint64) bool {
	_, kept := g.findKept(seq)
	return seq > g.stable && (kept || seq <= g.unrepeatable)
}
