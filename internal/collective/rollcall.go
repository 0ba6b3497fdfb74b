package collective

import "time"

// tickDelay is short beside any timeout, and long beside a small collective.
const tickDelay = 50 * time.Millisecond

// tickSoon is for a group with a run that could not be announced, or in a tree, that may wait for other nodes.
func (g *group) tickSoon() {
	if !g.tickDue {
		g.tickDue = true
		g.engine.runtime.After(tickDelay, g.tick)
	}
}

// tick announces runs that were waiting for a control stream, and calls the roll if any still wait.
func (g *group) tick() {
	g.owner.Lock()
	defer g.owner.Unlock()
	g.tickDue = false
	g.advance()
	switch {
	case g.fault != nil:
	case g.tree:
		g.reportAbsent()
	default:
		g.callRoll()
	}
}

// callRoll tells the other nodes which ranks here are waiting for the rest, so that they can name exactly those that are missing.
func (g *group) callRoll() {
	m := message{kind: kindRollCall}
	var waiting bool
	var sum uint64
	for _, rank := range g.local() {
		m.counts = append(m.counts, int64(g.called[rank]))
		waiting = waiting || g.called[rank] > g.announced
		sum += g.called[rank]
	}
	if waiting && sum != g.reported {
		g.reported = sum
		g.tellNeighbors(m)
	}
}

func (g *group) heardRollCall(node int, counts []int64) {
	ranks := g.Ranks[node]
	for i, rank := range ranks[:min(len(ranks), len(counts))] {
		g.called[rank] = uint64(counts[i])
	}
}
