package collective

// Every node sends every other one of two things about each collective: that its ranks are ready, or that it has failed.
// A failure may also follow a ready. If every node was ready with the same call, the collective is agreed, some rank may
// have its result, and a failure fails the group. Otherwise nothing was written, and the group goes on with the next.

import (
	"bytes"
	"fmt"
	"slices"

	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
)

const (
	// maxLive bounds how far a node runs ahead of the others, and so what they must store.
	maxLive = 64
	// crowdedBacklog keeps payloads off a control stream that is not keeping up.
	crowdedBacklog = 8 << 20
)

func (r *run) join(c *call, made proto.Call) {
	g := r.group
	if r.arrived++; r.failure != nil {
		late := *r.failure
		if late.code == proto.TimedOut {
			late = failure{proto.Aborted, "this rank came too late: " + late.reason}
		}
		c.finish(late)
		r.tidy()
		return
	}
	c.run, r.calls[c.rank.number], r.latest = r, c, c.rank.number
	if g.holding = g.holding || c.held; !r.charge(8*(len(made.Blocks)+2*len(c.sends)) + c.inlineBytes()) {
		return
	}
	r.compare(c.rank.number, made)
	if g.advance(); r.seq > g.announced {
		g.engine.lagging[g] = true
	}
}

func (r *run) compare(rank int, made proto.Call) {
	a, b := r.first, made
	switch {
	case !r.known:
		r.first, r.firstRank, r.known = made, rank, true
	case a.Kind != b.Kind || a.Reduction != b.Reduction || a.Root != b.Root || a.DType != b.DType || a.Element != b.Element ||
		a.Size != b.Size || !slices.Equal(a.Blocks, b.Blocks):
		r.disputed = true
		r.fail(failure{proto.Mismatch, r.group.contrast(r.firstRank, a, rank, b)})
	}
}

// advance announces the runs whose turn it is. Whatever may have made room for one calls it last.
func (g *group) advance() {
	for g.fault == nil && g.resumed == nil {
		r := g.runs[g.announced+1]
		if g.pull(); r == nil || r.failure == nil && (g.frozen || r.arrived < len(g.local()) || g.live >= maxLive || r.lacksInput()) {
			return
		}
		if r.failure == nil && r.wouldCrowd() {
			g.engine.lagging[g] = true
			return
		}
		if g.announced++; r.failure == nil {
			r.announce()
		} else {
			r.tidy()
		}
	}
}

// wouldCrowd reports whether announcing the run must wait for a control stream to drain.
func (r *run) wouldCrowd() bool {
	g := r.group
	return slices.ContainsFunc(g.local(), func(rank int) bool { return r.calls[rank].inlineBytes() > runCost }) &&
		slices.ContainsFunc(g.Names, func(node string) bool { return g.engine.network.Backlog(node) > crowdedBacklog })
}

func (r *run) announce() {
	g := r.group
	r.live = true
	g.live++
	if schedule.Kind(r.first.Kind).Reduces() {
		// The calls here are the same as the first, and have been checked.
		r.kernel, _ = reduce.For(r.first.DType, reduce.Op(r.first.Reduction))
	}
	payloads := r.pack()
	r.peers[g.node].balance = r.ownBalance()
	for node := range g.Names {
		if node != g.node {
			g.tell(node, r.readyFor(node, payloads))
		}
	}
	r.ready(g.node, r.readyFor(g.node, payloads))
}

func (r *run) readyFor(node int, payloads [][]byte) message {
	m := message{kind: kindReady, seq: r.seq, call: r.first, balance: r.peers[r.group.node].balance, counts: r.countsFor(node), latest: r.latest}
	if m.carried = payloads != nil; m.carried {
		m.payload = payloads[node]
	}
	return m
}

func (g *group) heardReady(from int, m message) error {
	r := g.run(m.seq)
	switch {
	case r == nil:
		return nil
	case r.peers[from].ready || r.peers[from].failed:
		return fmt.Errorf("it has spoken of collective %d already", m.seq)
	case !slices.Contains(g.Ranks[from], m.latest):
		return fmt.Errorf("it does not hold rank %d", m.latest)
	case !r.charge(len(m.payload) + 8*len(m.counts)):
		return nil
	}
	m.payload = bytes.Clone(m.payload)
	r.compare(g.Ranks[from][0], m.call)
	r.ready(from, m)
	g.advance()
	return nil
}

func (r *run) ready(node int, m message) {
	p := &r.peers[node]
	p.ready, p.balance, p.counts, p.carried, p.payload = true, m.balance, m.counts, m.carried, m.payload
	r.readies, r.balance = r.readies+1, r.balance+m.balance
	if r.readies < len(r.peers) || r.disputed {
		return
	}
	if r.balance != 0 {
		// Only the nodes of the two ranks can tell what differs. The others wait to hear it from them.
		if reason := r.imbalance(); reason != "" {
			r.fail(failure{proto.Mismatch, reason})
		}
		return
	}
	if r.agreed, r.group.agreed = true, max(r.group.agreed, r.seq); r.failure != nil {
		r.group.fail(*r.failure)
		return
	}
	for _, c := range r.calls {
		if c.traced.Meet(m.latest); c.inline {
			c.out.Memory = make([]byte, c.outSize)
		}
	}
	if slices.ContainsFunc(r.peers, func(p peer) bool { return !p.carried }) {
		r.execute()
	} else {
		r.noteStart()
		r.unpack()
	}
}

func (g *group) heardFail(from int, m message) {
	r := g.run(m.seq)
	switch {
	case r == nil && g.fault == nil && m.seq <= g.agreed: // it has succeeded here
		g.fail(m.failure)
	case r != nil && !r.peers[from].failed:
		r.peers[from].failed = true
		r.fails++
		r.fail(m.failure)
	}
}

func (r *run) fail(f failure) {
	g := r.group
	switch {
	case r.agreed:
		g.fail(f)
		return
	case r.failure == nil:
		r.end(f)
		r.failure, r.fails, r.peers[g.node].failed = &f, r.fails+1, true
		g.broadcast(message{kind: kindFail, seq: r.seq, failure: f})
	}
	r.tidy()
	g.advance()
}
