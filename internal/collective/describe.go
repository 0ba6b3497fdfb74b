package collective

import (
	"fmt"
	"time"

	"p2pd/internal/abridge"
	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
)

// maxNamed keeps errors and status short.
const maxNamed = 8

// Waiting says what the rank's oldest collectives are waiting for.
func (r *Rank) Waiting(now time.Duration) (lines []string) {
	calls := r.calls()
	for _, c := range calls[:min(len(calls), maxNamed)] {
		age := (now - c.traced.Submitted).Round(100 * time.Millisecond)
		lines = append(lines, fmt.Sprintf("%v, collective %d of the group, for %v: %s", c.kind, c.run.seq, age, c.run.describe()))
	}
	return lines
}

func (g *group) laggard(seq uint64) int {
	if r := g.runs[seq]; r != nil {
		for rank, node := range g.NodeOf {
			if !r.peers[node].ready && g.called[rank] < seq {
				return rank
			}
		}
	}
	return -1
}

func (r *run) describe() string {
	g := r.group
	var named []string
	for rank, node := range g.NodeOf {
		if !r.peers[node].ready && g.called[rank] < r.seq {
			named = append(named, g.who(rank)+g.reach(node))
		}
	}
	switch {
	case len(named) == 1:
		return named[0] + " has not called it"
	case len(named) > 1:
		return abridge.List(named, maxNamed) + " have not called it"
	case r.execution == nil:
		for node, p := range r.peers {
			if !p.ready {
				named = append(named, fmt.Sprintf("node %q%s", g.Names[node], g.reach(node)))
			}
		}
		return "every rank has called it, but it is behind earlier collectives, or a rank's data, on " + abridge.List(named, maxNamed)
	}
	for _, rank := range g.local() {
		if len(r.calls[rank].tickets) > 0 {
			named = append(named, g.who(rank))
		}
	}
	for node, p := range r.peers {
		if s := p.stream; s != nil && len(s.landing)+len(s.waiting)+len(s.sending) > 0 {
			named = append(named, fmt.Sprintf("node %q%s", s.name, g.reach(node)))
		}
	}
	if len(named) == 0 {
		named = []string{"earlier collectives"}
	}
	return fmt.Sprintf("every rank has called it; node %q has handled %d bytes, and is waiting for %s", g.Names[g.node], r.execution.moved, abridge.List(named, maxNamed))
}

func (g *group) reach(node int) string {
	if err := g.engine.network.Unreachable(g.Names[node]); err != nil {
		return fmt.Sprintf(" (%v)", err)
	}
	return ""
}

// contrast shows two calls that differ, in rank order, so that every node words it alike.
func (g *group) contrast(rankA int, a proto.Call, rankB int, b proto.Call) string {
	if rankA > rankB {
		rankA, a, rankB, b = rankB, b, rankA, a
	}
	differs := 0
	for differs < min(len(a.Blocks), len(b.Blocks)) && a.Blocks[differs] == b.Blocks[differs] {
		differs++
	}
	return fmt.Sprintf("%s calls %s, but %s calls %s", g.who(rankA), show(a, differs), g.who(rankB), show(b, differs))
}

// show lists counts from near the given rank, if there are too many to list them all.
func show(c proto.Call, near int) string {
	kind, element := schedule.Kind(c.Kind), max(c.Element, 1)
	text := kind.String()
	if kind.Reduces() {
		text += fmt.Sprintf("(%v)", reduce.Op(c.Reduction))
	}
	switch {
	case kind == schedule.Barrier:
	case kind == schedule.AllToAll:
		text += " of " + c.DType
	case c.Blocks != nil:
		first := 0
		if text += " of " + c.DType + " with counts "; near >= maxNamed && near < len(c.Blocks) {
			first, text = near, fmt.Sprintf("%sfrom rank %d of ", text, near)
		}
		var counts []string
		for _, size := range c.Blocks[first:] {
			counts = append(counts, fmt.Sprint(size/element))
		}
		text += "[" + abridge.List(counts, maxNamed) + "]"
	case kind.Blocked():
		text += fmt.Sprintf(" of %d %s for each rank", c.Size/element, c.DType)
	default:
		text += fmt.Sprintf(" of %d %s", c.Size/element, c.DType)
	}
	if kind.Rooted() {
		text += fmt.Sprint(" with root ", c.Root)
	}
	return text
}

// Lagging reports whether Tick should be called in a while.
func (e *Engine) Lagging() bool { return len(e.lagging) > 0 }

// Tick announces runs that were waiting for a control stream. And it tells other nodes which ranks
// here are waiting for the rest, so that they can name exactly those that are missing.
func (e *Engine) Tick() {
	lagging := e.lagging
	e.lagging = map[*group]bool{}
	for g := range lagging {
		g.advance()
		m, waiting, sum := message{kind: kindRollCall}, false, uint64(0)
		for _, rank := range g.local() {
			m.counts, waiting, sum = append(m.counts, int64(g.called[rank])), waiting || g.called[rank] > g.announced, sum+g.called[rank]
		}
		if waiting && sum != g.reported && g.fault == nil {
			g.reported = sum
			g.broadcast(m)
		}
	}
}

func (g *group) heardRollCall(from int, m message) {
	for i, rank := range g.Ranks[from][:min(len(g.Ranks[from]), len(m.counts))] {
		g.called[rank] = uint64(m.counts[i])
	}
}
