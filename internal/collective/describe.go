package collective

import (
	"fmt"
	"maps"
	"slices"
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
	r.lock()
	defer r.unlock()
	calls := r.sortedCalls()
	for _, c := range calls[:min(len(calls), maxNamed)] {
		age := (now - c.traced.Submitted).Round(100 * time.Millisecond)
		lines = append(lines, fmt.Sprintf("%v, collective %d of the group, for %v: %s", c.kind, c.run.seq, age, c.run.describe()))
	}
	return lines
}

// LateRank returns the lowest rank that has not called this rank's oldest collective, or -1.
func (r *Rank) LateRank() int {
	r.lock()
	defer r.unlock()
	calls := r.sortedCalls()
	if len(calls) == 0 || calls[0].run.execution != nil {
		return proto.NoRank
	}
	return calls[0].run.laggard()
}

func (r *run) describe() string {
	g := r.group
	if r.execution != nil {
		return fmt.Sprintf("every rank has called it; node %q has handled %d bytes, and is waiting for %s",
			g.Names[g.node], r.execution.moved, abridge.List(r.awaited(), maxNamed))
	}

	absent := r.absent()
	named := make([]string, absent.count) // those past the lowest are only counted
	for i, rank := range absent.lowest {
		named[i] = g.who(int(rank)) + g.reach(g.NodeOf[rank])
	}
	switch {
	case len(named) == 1:
		return named[0] + " has not called it"
	case len(named) > 1:
		return abridge.List(named, maxNamed) + " have not called it"
	}

	unheard := abridge.List(r.unheard(r.votes), maxNamed)
	if g.tree {
		return "not every node has confirmed that its ranks have called it; this node has yet to hear from " + unheard
	}
	return "every rank has called it, but it is still waiting for earlier collectives, or for a rank's input, on " + unheard
}

// unheard names the nodes for which a round is waiting here.
func (r *run) unheard(in round) (named []string) {
	g := r.group
	if !in.own {
		named = append(named, g.describeNode(g.node))
	}
	for _, node := range r.unheardNodes(in) {
		named = append(named, g.describeNode(node))
	}
	return named
}

// unheardNodes returns the neighbours among those.
func (r *run) unheardNodes(in round) (nodes []int) {
	g := r.group
	for edge, node := range g.neighbors {
		// A parent has nothing to say before it has heard from this node.
		due := !g.tree || g.isChild(edge) || in.toldUp
		if due && !in.heard.has(edge) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// awaited names what an execution is waiting for.
func (r *run) awaited() (named []string) {
	g := r.group
	if r.records.own {
		return r.unheard(r.records)
	}
	for _, rank := range g.local() {
		if r.calls[rank].copies.Owed() > 0 {
			named = append(named, g.who(rank))
		}
	}
	for _, node := range slices.Sorted(maps.Keys(r.exchanges)) {
		if r.exchanges[node].isBusy() {
			named = append(named, g.describeNode(node))
		}
	}
	if len(named) == 0 {
		return []string{"earlier collectives"}
	}
	return named
}

func (g *group) describeNode(node int) string {
	return fmt.Sprintf("node %q%s", g.Names[node], g.reach(node))
}

func (g *group) reach(node int) string {
	if err := g.engine.path.Unreachable(g.Names[node]); err != nil {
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
		text += " of " + c.DType + " with counts "
		if near >= maxNamed && near < len(c.Blocks) {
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
