package collective

import (
	"p2pd/internal/flow"
)

const (
	// advanceChunks is the credit that a request gives ahead of any memory. It covers all of a collective of a few MiB,
	// and the time that the first real credit takes for a larger one.
	advanceChunks = 16
	// maxAdvanced is the most live runs with which it is given. With more, real credit is ahead anyway.
	maxAdvanced = 2
)

// exchange is the two flows between one run and one other node. Their chunks are numbered in the order of the plan.
type exchange struct {
	run  *run
	node int

	in      flow.In
	advance int64
	landing map[int64]*task

	out      flow.Out
	numbered int64
	sending  map[int64]*task
}

func (r *run) exchange(node int) *exchange {
	x := r.exchanges[node]
	if x == nil {
		x = &exchange{run: r, node: node, landing: map[int64]*task{}, sending: map[int64]*task{}}
		if r.exchanges == nil {
			r.exchanges = map[int]*exchange{}
		}
		r.exchanges[node] = x
	}
	return x
}

// request opens the flow from the other node with a message.
func (x *exchange) request(m message) {
	g := x.run.group
	if g.live <= maxAdvanced {
		x.advance = advanceChunks
	}
	x.in.Request(g.owner, x, g.Names[x.node], flow.Collectives, x.advance, g.encode(m))
}

// acceptRequest takes up the flow to another node, if the message asks for it. The run may be nil.
func (r *run) acceptRequest(node int, from flow.Message) {
	if r == nil || r.failure != nil || !from.Requests() {
		return
	}
	x := r.exchange(node)
	if !x.out.IsOpen() {
		x.out.Accept(r.group.owner, x, from)
	}
}

// expect gives the next chunk from the node its memory. It reports true if the chunk is there already.
func (x *exchange) expect(t *task, memory []byte) (landed bool) {
	if !x.in.IsOpen() {
		x.request(message{kind: kindOpen, seq: x.run.seq})
	}
	index := x.in.Expected()
	landed = x.in.Expect(memory)
	if !landed {
		x.landing[index] = t
	}
	return landed
}

// credit sends nothing while the advance covers all that is expected.
func (x *exchange) credit() {
	if x.in.Expected() > x.advance || x.in.SenderWaits() {
		x.in.Credit()
	}
}

// number gives the next chunk to the node its index.
func (x *exchange) number() int64 {
	x.numbered++
	return x.numbered - 1
}

func (x *exchange) send(t *task, index int64) {
	g, e := x.run.group, t.execution
	chunk := t.result.Chunk()
	chunk.Share = g.epoch
	// The plan is not listed ahead, so what follows is judged from the levels that have been.
	chunksInAll := x.numbered * int64(e.plan.Levels) / int64(e.level)
	chunk.Behind = (chunksInAll - index - 1) * int64(len(chunk.Data))
	// While the work area has room to spare, the end of the collective is receipt enough.
	chunk.Prompt = g.held > promptAbove || e.cramped || t.crosses

	// On a long path, chunks run ahead of their credit, so that slots do not wait for its trip.
	if index >= advanceChunks {
		x.out.SetLead(g.engine.path.InFlight(g.Names[x.node]) / e.plan.Slot)
	}
	x.sending[index] = t
	x.out.Put(index, chunk)
}

func (x *exchange) close() {
	x.in.Close()
	x.out.Close()
}

// Landed implements flow.Sink.
func (x *exchange) Landed(index int64) {
	t := x.landing[index]
	delete(x.landing, index)
	t.gotInput()
	t.execution.settle()
}

// Sent implements flow.Source.
func (x *exchange) Sent(index int64) {
	t := x.sending[index]
	delete(x.sending, index)
	t.sent()
	t.execution.settle()
}

// The plan decides when a chunk gets memory, and failures go by the votes' way. So the flows' other events call for nothing.

func (*exchange) Demanded()              {}
func (*exchange) Refused(int64)          {}
func (*exchange) Credited()              {}
func (*exchange) Withdrawn(flow.Outcome) {}
func (*exchange) Finished(flow.Outcome)  {}

// isBusy reports whether chunks are on their way in either direction.
func (x *exchange) isBusy() bool { return len(x.landing)+len(x.sending) > 0 }
