package collective

// A failure says who is at fault, and takes that with it to every node. So a rank that hears of it through a third
// one names the same culprit as the rank that found it.

import (
	"maps"
	"slices"

	"github.com/zeebo/xxh3"

	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

// failure is why a collective has ended. One with no code is success.
type failure struct {
	code    proto.Code
	reason  string
	culprit proto.Culprit

	// A mismatch is between two ranks, the culprit and its opponent, and nothing says which of them is right.
	// So each rank is given the one that it disagrees with. culpritCall is the fingerprint of the culprit's call.
	opponent    proto.Culprit
	culpritCall uint64
}

func (f failure) write(w wire.Writer) wire.Writer {
	w = f.culprit.Write(w.U8(uint8(f.code)).Text(f.reason))
	return f.opponent.Write(w).U64(f.culpritCall)
}

func readFailure(r *wire.Reader) failure {
	return failure{proto.Code(r.U8()), proto.Clip(r.Text()), proto.ReadCulprit(r), proto.ReadCulprit(r), r.U64()}
}

// culpritFor returns the culprit that a call's own rank is told.
func (f failure) culpritFor(c *call) proto.Culprit {
	if f.opponent.IsNobody() {
		return f.culprit
	}
	sidesWithCulprit := c.rank.number == f.culprit.Rank() || fingerprint(c.made) == f.culpritCall
	if sidesWithCulprit {
		return f.opponent
	}
	return f.culprit
}

func fingerprint(made proto.Call) uint64 { return xxh3.Hash(made.Write(nil)) }

// rankFailure is a failure that is a rank's doing. The cause completes a sentence that starts with that rank.
func (g *group) rankFailure(code proto.Code, rank int, cause string) failure {
	return failure{code: code, reason: g.who(rank) + " " + cause, culprit: g.atRank(rank)}
}

// mismatch is the failure of two ranks whose calls differ.
func (g *group) mismatch(rankA int, a proto.Call, rankB int, b proto.Call) failure {
	return failure{
		code: proto.Mismatch, reason: g.contrast(rankA, a, rankB, b),
		culprit: g.atRank(rankB), opponent: g.atRank(rankA), culpritCall: fingerprint(b),
	}
}

func (g *group) atRank(rank int) proto.Culprit { return proto.AtRank(rank, g.Names[g.NodeOf[rank]]) }

// atNode names a node, and its rank too if it has only one in the group.
func (g *group) atNode(node int) proto.Culprit {
	if len(g.Ranks[node]) == 1 {
		return g.atRank(g.Ranks[node][0])
	}
	return proto.AtNode(g.Names[node])
}

// holdup returns who the run is waiting for, as far as this node can see: the first of those that describe names.
func (r *run) holdup() proto.Culprit {
	g := r.group
	if r.execution == nil {
		laggard := r.laggard()
		if laggard >= 0 {
			return r.atLaggard(laggard)
		}
		return r.firstUnheard(r.votes)
	}
	if r.records.own {
		return r.firstUnheard(r.records)
	}

	for _, rank := range g.local() {
		if r.calls[rank].copies.Owed() > 0 {
			return g.atRank(rank)
		}
	}
	for _, node := range slices.Sorted(maps.Keys(r.exchanges)) {
		if r.exchanges[node].isBusy() {
			return g.atNode(node)
		}
	}
	return proto.Culprit{}
}

// atLaggard names only the rank's node if all the ranks there seem late, since some may have called since its last roll call.
// A timeout that is long enough to be diagnosed gets its rank then.
func (r *run) atLaggard(rank int) proto.Culprit {
	g := r.group
	node := g.NodeOf[rank]
	allSeemLate := r.absentFrom(node).count == len(g.Ranks[node])
	if allSeemLate && !g.tree {
		return g.atNode(node)
	}
	return g.atRank(rank)
}

// firstUnheard returns nobody if this node has yet to speak itself, since the others are then not late.
func (r *run) firstUnheard(in round) proto.Culprit {
	nodes := r.unheardNodes(in)
	if !in.own || len(nodes) == 0 {
		return proto.Culprit{}
	}
	return r.group.atNode(nodes[0])
}
