package collective

// A node that is about to restart has every node freeze: announce no more. What all had announced is then finished,
// and nothing later can be agreed. When it is back, each side forgets what the other said of unfinished collectives and
// repeats what it said itself. Nobody thaws before all have done so, so no ready of the old daemon meets a new one.

import (
	"fmt"
	"math"

	"p2pd/internal/proto"
)

// maxSpread bounds how many more collectives one rank may have ended than another of its node. Only failures let it.
const maxSpread = 1 << 16

// Position is how far a node has come in a group's collectives.
type Position struct {
	// Settled is the number up to which it needs to hear no more, and Announced that up to which it has spoken.
	Settled, Announced uint64
	// Open is the first that has begun on some node and has not ended here.
	Open uint64
}

// Position is that of the rank's node, as is the effect of all that follows but Resume.
func (r *Rank) Position() Position {
	g := r.group
	p := Position{Settled: g.announced, Announced: g.announced, Open: math.MaxUint64}
	for seq, run := range g.runs {
		if p.Settled = min(p.Settled, seq-1); run.failure == nil {
			p.Open = min(p.Open, seq)
		}
	}
	return p
}

// Freeze sets whether collectives wait to be announced.
func (r *Rank) Freeze(frozen bool) {
	r.group.frozen = frozen
	r.group.advance()
}

// Resume makes a rank that has just been opened go on after the collectives that it has ended. written is the last
// that may have given it output. Every node is lost until Rejoin, and nothing is announced until Complete.
func (r *Rank) Resume(ended, written uint64) {
	g := r.group
	if g.resumed == nil {
		g.resumed, g.announced = map[int]uint64{}, ended
		for node := range g.Names {
			g.lost[node] = node != g.node
		}
	}
	g.resumed[r.number], g.called[r.number] = ended, ended
	g.announced, g.agreed = min(g.announced, ended), max(g.agreed, written)
}

// Complete says that every rank of this node has resumed, or has gone.
func (r *Rank) Complete() {
	g := r.group
	resumed := g.resumed
	for _, rank := range g.local() {
		if g.agreed > g.announced || resumed[rank] > g.announced+maxSpread {
			g.collapse(g.interrupted(g.node))
		}
		for seq := g.announced + 1; seq <= resumed[rank] && g.fault == nil; seq++ {
			if skipped := g.run(seq); skipped != nil {
				skipped.arrived++
				skipped.fail(g.missed(g.node))
			}
		}
	}
	g.resumed = nil
	g.advance()
}

// Lose says that a node's daemon has gone and is expected back. Nothing is said to it, or heard from it, until Rejoin.
func (r *Rank) Lose(name string) {
	g, node := r.group, r.group.nodeNumbers[name]
	g.lost[node] = true
	for _, run := range g.sortedRuns() {
		if run.agreed {
			g.fail(g.interrupted(node))
			return
		}
		p := run.peers[node]
		if p.ready {
			run.readies, run.balance = run.readies-1, run.balance-p.balance
		}
		if p.stream != nil { // its credit may come ahead of the agreement
			p.stream.close()
		}
		run.peers[node] = peer{failed: p.failed}
	}
}

// Rejoin tells a node that is back what it needs to hear of the collectives after the settled ones.
func (r *Rank) Rejoin(name string, settled uint64) {
	g, node := r.group, r.group.nodeNumbers[name]
	g.lost[node], g.reported = false, 0
	switch {
	case g.broken:
		g.tell(node, message{kind: kindBreak, failure: *g.fault})
		return
	case g.agreed > settled || g.announced > settled+maxSpread:
		g.fail(g.interrupted(node, g.node))
		return
	}
	for seq := settled + 1; seq <= g.announced; seq++ {
		if g.runs[seq] == nil {
			g.tell(node, message{kind: kindFail, seq: seq, failure: g.missed(node)})
		}
	}
	for _, run := range g.sortedRuns() {
		if run.failure != nil {
			g.tell(node, message{kind: kindFail, seq: run.seq, failure: g.replayed(*run.failure, node)})
		} else if run.live {
			g.tell(node, run.readyFor(node, run.pack()))
		}
	}
	g.engine.lagging[g] = true
}

// Forsake ends the group's collectives, because a rank whose node was lost will not be back.
func (r *Rank) Forsake(rank int, cause string) {
	r.group.fail(failure{proto.PeerLost, r.group.who(rank) + " " + cause})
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
