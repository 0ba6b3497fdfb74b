package collective

// While a node is away, the others are frozen: they cast no vote. When it is back, it and each neighbour repeat the failures
// that the other may have missed. Nobody thaws before all have done so, and retry.go then has all vote again.
//
// Clients post again the small collectives that are not stable, so those are run again as if they had not ended.

import (
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/rendezvous"
)

// maxSpread bounds how many more collectives one rank may have ended than another of its node. Only failures let it.
const maxSpread = 1 << 16

// Position is that of the rank's node, as is the effect of all the methods that follow.
func (r *Rank) Position() rendezvous.Position {
	g := r.lock()
	defer r.unlock()
	return rendezvous.Position{Settled: g.settled, Attempt: g.attempt}
}

// Freeze sets whether collectives wait to be announced.
func (r *Rank) Freeze(frozen bool) {
	g := r.lock()
	defer r.unlock()
	g.frozen = frozen
	g.advance()
}

// Resume is Open for a rank that goes on from where its client was.
// Every node is lost until Rejoin, and nothing is announced until Complete.
func (s *Session) Resume(stream *trace.Stream, nodes, sites []string, progress proto.Progress) *Rank {
	ended := progress.Ended
	g := s.engine.groupFor(stream, nodes, sites)
	g.owner.Lock()
	defer g.owner.Unlock()
	if g.resumed == nil {
		g.resumed, g.announced, g.mustRepeat = map[int]uint64{}, ended, true
		for node := range g.Names {
			g.lost[node] = node != g.node
		}
	}
	g.resumed[stream.Rank], g.called[stream.Rank] = ended, ended
	g.announced = min(g.announced, ended)
	g.settled = g.announced
	g.abandoned = max(g.abandoned, progress.Abandoned)
	g.stable = max(g.stable, progress.Stable)
	return s.open(g, stream)
}

// Complete says that every rank of this node has resumed, or has gone.
func (r *Rank) Complete() {
	g := r.lock()
	defer r.unlock()
	g.skipTo(g.stable)
	for _, rank := range g.local() {
		ended := g.resumed[rank]
		if g.abandoned > 0 || ended > g.announced+maxSpread {
			g.collapse(g.interrupted(g.node))
		}
		for seq := g.announced + 1; seq <= ended && g.fault == nil; seq++ {
			g.abstain(seq, g.missed(g.node))
		}
	}
	g.resumed = nil
	g.releaseRanks()
	g.advance()
}

// Lose says that a node's daemon has gone and is expected back. Nothing is said to it, or heard from it, until Rejoin.
func (r *Rank) Lose(name string) {
	g := r.lock()
	defer r.unlock()
	node := g.nodeNumbers[name]
	if !g.lost[node] {
		g.lost[node] = true
		g.retry(g.attempt + 1)
	}
}

// Rejoin tells a node that is back what has failed after the collectives that it has settled.
// Its position gives a new daemon an attempt in which its last one has not voted.
func (r *Rank) Rejoin(name string, position rendezvous.Position) {
	g := r.lock()
	defer r.unlock()
	node := g.nodeNumbers[name]
	g.lost[node], g.reported = false, 0
	g.adopt(position.Attempt)
	edge, isNeighbor := g.edgeTo[node]
	g.updateStable()
	settled := max(position.Settled, g.stable)
	switch {
	case !isNeighbor:
	case g.broken:
		g.tell(node, message{kind: kindBreak, failure: *g.fault})
	case g.announced > settled+maxSpread:
		g.fail(g.interrupted(node, g.node))
	default:
		g.confirmFailures(node, settled)
		g.repeatFailures(node, settled)
		g.tellProgress(edge)
	}
}

// confirmFailures repeats the failures that followed the last success here, although the node has settled them.
// A crash may have lost the news, while the vote before it let a collective succeed there. The node then breaks the group.
func (g *group) confirmFailures(node int, settled uint64) {
	first := max(g.agreed, g.stable) + 1
	for seq := first; seq <= min(settled, g.settled, first+maxSpread); seq++ {
		g.tell(node, message{kind: kindFail, seq: seq, failure: g.interrupted(g.node, node)})
	}
}

func (g *group) repeatFailures(node int, settled uint64) {
	for seq := settled + 1; seq <= g.announced; seq++ {
		_, succeeded := g.findKept(seq)
		if !succeeded && g.runs[seq] == nil {
			g.tell(node, message{kind: kindFail, seq: seq, failure: g.missed(node)})
		}
	}
	for _, run := range g.sortedRuns() {
		if run.failure != nil {
			g.tell(node, message{kind: kindFail, seq: run.seq, failure: g.replayed(*run.failure, node)})
		}
	}
	if g.stoppedAt != 0 {
		g.tell(node, g.stopMessage())
	}
}

// Forsake ends the group's collectives, because a rank whose node was lost will not be back.
func (r *Rank) Forsake(rank int, cause string) {
	g := r.lock()
	defer r.unlock()
	g.fail(g.rankFailure(proto.PeerLost, rank, cause))
}

func (g *group) interrupted(nodes ...int) failure {
	named := fmt.Sprintf("%q", g.Names[nodes[0]])
	culprit := g.atNode(nodes[0])
	if len(nodes) > 1 {
		culprit = proto.Culprit{} // either may be the one that was away
		named += fmt.Sprintf(" or %q", g.Names[nodes[1]])
	}
	reason := fmt.Sprintf("a collective was abandoned midway while the daemon of node %s was restarting or out of reach, so %s", named, mustRejoin)
	return failure{code: proto.PeerLost, reason: reason, culprit: culprit}
}

func (g *group) missed(node int) failure {
	reason := fmt.Sprintf("another rank cancelled this collective or timed out in it while the daemon of node %q was restarting or out of reach", g.Names[node])
	return failure{code: proto.Aborted, reason: reason, culprit: g.atNode(node)}
}

// replayed returns a failure as it is repeated to a node that was out of touch when it happened.
//
// A timeout is shared only with the ranks that were waiting, and that node cannot tell which of its ranks were: their
// calls race with this message. So they all learn that the collective was given up, whichever arrives first.
func (g *group) replayed(f failure, node int) failure {
	if f.code != proto.TimedOut {
		return f
	}
	missed := g.missed(node)
	missed.reason += ": " + f.reason
	return missed
}
