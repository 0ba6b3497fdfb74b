package collective

// On each edge a node says one of two things about each collective: its vote, or that it has failed. A failure may also
// follow a vote. If every node has voted for the same call, the collective is agreed, some rank may have its result, and
// a failure breaks the group. Otherwise nothing was written, and the group goes on with the next.
//
// In a tree, a vote to the parent speaks for the whole subtree, and the one back is the root's verdict.

import (
	"bytes"
	"fmt"
	"math"
	"slices"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/reduce"
)

const (
	// maxLive bounds how far a node runs ahead of the others, and so what they must store.
	maxLive = 64
	// crowdedBacklog keeps payloads off a control stream that is not keeping up.
	crowdedBacklog = 8 << 20
)

// join adds a local rank's call.
func (r *run) join(c *call, made proto.Call) {
	g := r.group
	c.made = made
	r.arrived++
	r.begun = r.begun || c.kept || len(c.final) > 0
	if r.begun && r.failure != nil {
		g.fail(g.interrupted(g.node))
		c.finish(*g.fault)
		return
	}
	if r.failure != nil {
		c.finish(r.failure.forLateRank())
		r.tidy()
		return
	}

	c.run, r.calls[c.rank.number] = r, c
	g.holding = g.holding || c.held
	if !r.charge(8*(len(made.Blocks)+2*len(c.sends)) + c.inlineBytes()) {
		return
	}
	r.latest = c.rank.number
	r.compare(c.rank.number, made)
	g.advance()
	if r.seq > g.announced || g.tree {
		g.tickSoon()
	}
}

// forLateRank keeps a timeout from a rank that was not waiting.
func (f failure) forLateRank() failure {
	if f.code == proto.TimedOut {
		return failure{code: proto.Aborted, reason: "this rank came too late: " + f.reason, culprit: f.culprit}
	}
	return f
}

func (r *run) compare(rank int, made proto.Call) {
	switch {
	case !r.known:
		r.first, r.firstRank, r.known = made, rank, true
	case !sameCall(r.first, made):
		r.disputed = true
		r.fail(r.group.mismatch(r.firstRank, r.first, rank, made))
	}
}

func sameCall(a, b proto.Call) bool {
	sameElements := a.DType == b.DType && a.Element == b.Element
	sameSizes := a.Size == b.Size && slices.Equal(a.Blocks, b.Blocks)
	return a.Kind == b.Kind && a.Reduction == b.Reduction && a.Root == b.Root && sameElements && sameSizes
}

// advance announces the runs whose turn it is. Whatever may have made room for one calls it last.
func (g *group) advance() {
	for g.fault == nil && g.resumed == nil {
		g.repeat()
		g.pull()
		r := g.runs[g.announced+1]
		switch {
		case r == nil || g.fault != nil:
			return
		case r.failure != nil:
			g.announced++
			r.tidy()
		case g.frozen || g.mustRepeat || r.arrived < len(g.local()):
			return
		case r.proven:
			g.announced++
			r.confirm()
		case g.live >= maxLive || r.lacksInput() || g.keepsTooMuch():
			return
		case r.wouldCrowd():
			g.tickSoon()
			return
		default:
			g.announced++
			r.live = true
			g.live++
			r.vote()
		}
	}
}

// wouldCrowd reports whether the run's payloads must wait for a control stream to drain.
func (r *run) wouldCrowd() bool {
	g := r.group
	hasPayload := func(rank int) bool { return r.calls[rank].inlineBytes() > runCost }
	crowded := func(node int) bool { return g.engine.path.Backlog(g.Names[node]) > crowdedBacklog }
	return slices.ContainsFunc(g.local(), hasPayload) && slices.ContainsFunc(g.neighbors, crowded)
}

// vote casts this node's own vote, once in each attempt.
func (r *run) vote() {
	r.group.updateStable()
	if r.kind().Reduces() {
		// The calls here are the same as the first, and have been checked.
		r.kernel, _ = reduce.For(r.first.DType, reduce.Op(r.first.Reduction))
	}
	r.ours = vote{call: r.first, balance: r.ownBalance(), final: r.ownFinal()}
	r.votes.own = true
	r.relayVotes()
}

func (g *group) heardVote(edge int, m message, from flow.Message) error {
	g.heardComplete(edge, m.complete)
	r := g.run(m.seq)
	switch {
	case r == nil:
		return nil
	case r.votes.heard.has(edge) || r.failed.has(edge):
		return fmt.Errorf("it has spoken of collective %d already", m.seq)
	case m.latest < 0 || m.latest >= len(g.NodeOf):
		return fmt.Errorf("the group has no rank %d", m.latest)
	case !m.final.Within(math.MaxInt64):
		return fmt.Errorf("its final ranges of collective %d are not in order", m.seq)
	case !g.hasNodes(m.near):
		return fmt.Errorf("its vote for collective %d names a node that the group lacks", m.seq)
	}
	cost := len(m.payload) + 8*len(m.counts) + 8*len(m.final) + 16*len(m.near)
	r.heardCost += cost
	if !r.charge(cost) {
		return nil
	}

	node := g.neighbors[edge]
	r.compare(g.Ranks[node][0], m.call)
	r.acceptRequest(node, from)
	r.heard[edge] = m.vote
	r.heard[edge].payload = bytes.Clone(m.payload)
	r.votes.heard.add(edge)
	r.latest = m.latest
	r.relayVotes()
	g.advance()
	if g.tree {
		g.tickSoon()
	}
	return nil
}

// relayVotes follows each vote, this node's included.
func (r *run) relayVotes() {
	g := r.group
	if r.disputed {
		return
	}
	if g.dueUp(r.votes) && r.failure == nil {
		r.votes.toldUp = true
		r.voteUp()
	}
	// A failure here before the vote went up means that no node can have a verdict.
	if g.dueDown(r.votes) && r.votes.toldUp {
		r.votes.toldDown = true
		r.conclude()
	}
}

func (r *run) voteUp() {
	g := r.group
	if g.tree {
		r.gatherSubtree()
	} else {
		r.packForEach()
	}
	for edge := range g.above {
		r.said[edge].latest = r.latest
		r.tellVote(edge)
	}
}

// tellVote requests the neighbour's chunks too, if there will be some. So credit travels with the agreement.
func (r *run) tellVote(edge int) {
	g := r.group
	node := g.neighbors[edge]
	m := message{kind: kindVote, seq: r.seq, vote: r.said[edge]}
	m.complete, _ = g.toward(edge)
	switch {
	case g.lost[node]:
	case m.carried || g.tree:
		g.tell(node, m)
	default:
		r.exchange(node).request(m)
	}
}

// conclude acts on the votes of all nodes.
func (r *run) conclude() {
	g := r.group
	verdict := r.verdict()
	for edge := g.above; edge < len(g.neighbors) && r.failure == nil; edge++ {
		r.said[edge] = verdict
		r.tellVote(edge)
	}
	if verdict.balance != 0 {
		r.explainImbalance()
		return
	}

	r.agreed = true
	g.agreed = max(g.agreed, r.seq)
	if r.failure != nil {
		g.fail(*r.failure)
		return
	}
	for _, c := range r.calls {
		c.traced.Meet(verdict.latest)
		if c.inline {
			c.out.Memory = make([]byte, c.outSize)
		}
	}
	if verdict.carried {
		r.unpack(verdict)
		return
	}
	r.execute(verdict)
}

// verdict sums all nodes' votes. In a tree the root has done so.
func (r *run) verdict() vote {
	g := r.group
	if g.tree && !g.isRoot() {
		return r.heard[0]
	}
	verdict := r.ours
	verdict.latest = r.latest
	if g.tree {
		return verdict
	}
	verdict.final, verdict.near = slices.Clone(verdict.final), slices.Clone(verdict.near)
	for _, v := range r.heard {
		verdict.final = verdict.final.AddAll(v.final, 0)
		verdict.distant = verdict.distant || v.distant
		verdict.near = append(verdict.near, v.near...)
		verdict.balance += v.balance
		verdict.carried = verdict.carried && v.carried
		verdict.width = max(verdict.width, v.width)
	}
	return verdict
}

func (g *group) heardFail(edge int, m message) {
	r := g.run(m.seq)
	switch {
	case r == nil && g.fault == nil && g.mayHaveSucceeded(m.seq):
		g.fail(m.failure)
	case r != nil && !r.failed.has(edge):
		r.failed.add(edge)
		r.fail(m.failure)
	}
}

func (r *run) fail(f failure) {
	g := r.group
	if r.agreed || r.begun {
		g.fail(f)
		return
	}
	if r.failure == nil {
		r.end(f)
		r.failure = &f
		g.tellNeighbors(message{kind: kindFail, seq: r.seq, failure: f})
	}
	r.tidy()
	g.advance()
	if g.tree {
		g.tickSoon()
	}
}
