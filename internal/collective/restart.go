package collective

// A node that is about to restart has every node freeze: vote no more. What all had voted for is then finished,
// and nothing later can be agreed. When it is back, it and each neighbour forget what the other said of unfinished
// collectives, and repeat what they said themselves. Nobody thaws before all have done so.
//
// Clients post again the small collectives that are not stable, so those are run again as if they had not ended.

import (
	"fmt"
	"math"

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
	p := rendezvous.Position{Settled: g.announced, Announced: g.announced, Open: math.MaxUint64}
	for seq, run := range g.runs {
		p.Settled = min(p.Settled, seq-1)
		if run.failure == nil {
			p.Open = min(p.Open, seq)
		}
	}
	return p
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
func (s *Session) Resume(stream *trace.Stream, nodes []string, progress proto.Progress) *Rank {
	ended := progress.Ended
	g := s.engine.groupFor(stream, nodes)
	g.owner.Lock()
	defer g.owner.Unlock()
	if g.resumed == nil {
		g.resumed, g.announced = map[int]uint64{}, ended
		for node := range g.Names {
			g.lost[node] = node != g.node
		}
	}
	g.resumed[stream.Rank], g.called[stream.Rank] = ended, ended
	g.announced = min(g.announced, ended)
	g.settled = g.announced
	g.agreed = max(g.agreed, progress.Written)
	g.stable = max(g.stable, progress.Stable)
	g.unrepeatable = g.agreed
	return s.open(g, stream)
}

// Complete says that every rank of this node has resumed, or has gone.
func (r *Rank) Complete() {
	g := r.lock()
	defer r.unlock()
	g.skipTo(g.stable)
	for _, rank := range g.local() {
		ended := g.resumed[rank]
		if g.agreed > g.announced || ended > g.announced+maxSpread {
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
	g.lost[node] = true
	for _, run := range g.sortedRuns() {
		if run.agreed {
			g.fail(g.interrupted(node))
			return
		}
		run.forgetNode(node)
	}
}

// forgetNode drops what a node has said. In a tree, a vote that has gone on with that in it stays: the node can only say the same again, or fail.
func (r *run) forgetNode(node int) {
	if x := r.exchanges[node]; x != nil {
		x.close()
		delete(r.exchanges, node)
	}
	if edge, isNeighbor := r.group.edgeTo[node]; isNeighbor {
		r.votes.heard.remove(edge)
		r.records.heard.remove(edge)
		if r.absences != nil {
			r.absences[edge] = absences{}
		}
	}
}

// Rejoin tells a node that is back what it needs to hear of the collectives after the settled ones.
func (r *Rank) Rejoin(name string, settled uint64) {
	g := r.lock()
	defer r.unlock()
	node := g.nodeNumbers[name]
	g.lost[node], g.reported = false, 0
	edge, isNeighbor := g.edgeTo[node]
	g.updateStable()
	settled = max(settled, g.stable)
	switch {
	case !isNeighbor:
	case g.broken:
		g.tell(node, message{kind: kindBreak, failure: *g.fault})
	case g.unrepeatable > settled || g.announced > settled+maxSpread:
		g.fail(g.interrupted(node, g.node))
	default:
		g.confirmFailures(node, settled)
		g.repeatEnded(edge, settled)
		g.repeatOpen(edge)
		g.tellProgress(edge)
		g.tickSoon()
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

func (g *group) repeatEnded(edge int, settled uint64) {
	node := g.neighbors[edge]
	for seq := settled + 1; seq <= g.announced; seq++ {
		at, succeeded := g.findKept(seq)
		switch {
		case succeeded:
			g.tell(node, message{kind: kindVote, seq: seq, vote: g.kept[at].said[edge]})
		case g.runs[seq] == nil:
			g.tell(node, message{kind: kindFail, seq: seq, failure: g.missed(node)})
		}
	}
}

func (g *group) repeatOpen(edge int) {
	node := g.neighbors[edge]
	for _, run := range g.sortedRuns() {
		switch {
		case run.failure != nil:
			g.tell(node, message{kind: kindFail, seq: run.seq, failure: g.replayed(*run.failure, node)})
		case g.told(run.votes, edge):
			run.tellVote(edge)
		}
		if run.absences != nil {
			run.absences[edge].said = nil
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
	g.fail(failure{proto.PeerLost, g.who(rank) + " " + cause})
}

func (g *group) interrupted(nodes ...int) failure {
	named := fmt.Sprintf("%q", g.Names[nodes[0]])
	if len(nodes) > 1 {
		named += fmt.Sprintf(" or %q", g.Names[nodes[1]])
	}
	return failure{proto.PeerLost, fmt.Sprintf("the daemon of node %s ended in the middle of a collective, so the group must be joined again", named)}
}

func (g *group) missed(node int) failure {
	return failure{proto.Aborted, fmt.Sprintf("another rank had given it up by the time that node %q was back in touch", g.Names[node])}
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
