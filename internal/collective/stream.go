package collective

import (
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/stripe"
)

// stream is the chunks that one run exchanges with one node. In each direction they are
// numbered in the order of the plan, and that number is the Offset of their key.
type stream struct {
	run  *run
	node int
	name string

	ours               uint64 // the transfer under which chunks come here
	expected, credited int64
	landing            map[int64]*task

	theirs            uint64
	numbered, allowed int64
	waiting           map[int64]*task // for credit
	sending           map[int64]*task
}

func (r *run) stream(node int) *stream {
	p, e := &r.peers[node], r.group.engine
	if p.stream == nil {
		e.lastTransfer++
		p.stream = &stream{
			run: r, node: node, name: r.group.Names[node], ours: e.lastTransfer,
			landing: map[int64]*task{}, waiting: map[int64]*task{}, sending: map[int64]*task{},
		}
		e.incoming[p.stream.ours] = p.stream
	}
	return p.stream
}

func (s *stream) expect(t *task, memory []byte) {
	s.landing[s.expected] = t
	s.run.group.engine.network.Expect(s.name, stripe.Key{Flow: s.ours, Index: s.expected}, memory)
	s.expected++
}

func (s *stream) credit() {
	if s.credited < s.expected {
		s.credited = s.expected
		s.run.group.tell(s.node, message{kind: kindCredit, seq: s.run.seq, transfer: s.ours, chunks: s.expected})
	}
}

// Landed says that an expected chunk is whole in its memory. It ignores those that are not a collective's.
func (e *Engine) Landed(key stripe.Key) {
	if s := e.incoming[key.Flow]; s != nil && s.landing[key.Index] != nil {
		t := s.landing[key.Index]
		delete(s.landing, key.Index)
		t.gotInput()
		t.execution.settle()
	}
}

func (s *stream) number() int64 {
	s.numbered++
	return s.numbered - 1
}

func (s *stream) send(t *task, number int64) {
	if number >= s.allowed {
		s.waiting[number] = t
		return
	}
	s.sending[number] = t
	// The plan is not listed ahead, so what follows is judged from the levels that have been.
	x := t.execution
	behind := (s.numbered*int64(x.plan.Levels)/int64(x.level) - number - 1) * int64(len(t.result.memory))
	x.group.engine.network.Put(s.name, stripe.Chunk{
		Key: stripe.Key{Flow: s.theirs, Index: number}, Data: t.result.memory, Backing: t.backing(), Share: x.group.epoch, Behind: behind,
	})
}

// heardCredit may come before the run is agreed here, since the last ready can reach the other node first.
func (g *group) heardCredit(from int, m message) error {
	r := g.runs[m.seq]
	if r == nil || !r.live {
		return nil
	}
	s := r.stream(from)
	if m.transfer < firstTransfer || s.theirs != 0 && s.theirs != m.transfer {
		return fmt.Errorf("credit for collective %d is malformed", m.seq)
	}
	s.theirs, s.allowed, g.engine.outgoing[remoteTransfer{s.name, m.transfer}] = m.transfer, max(s.allowed, m.chunks), s
	for _, number := range slices.Sorted(maps.Keys(s.waiting)) {
		if t := s.waiting[number]; number < s.allowed {
			delete(s.waiting, number)
			s.send(t, number)
		}
	}
	return nil
}

// Sent says that the links are done with a chunk that was put. It ignores those that are not a collective's.
func (e *Engine) Sent(node string, key stripe.Key) {
	if s := e.outgoing[remoteTransfer{node, key.Flow}]; s != nil && s.sending[key.Index] != nil {
		t := s.sending[key.Index]
		delete(s.sending, key.Index)
		t.gaveOutput()
		t.execution.settle()
	}
}

func (s *stream) close() {
	e := s.run.group.engine
	for number := range s.landing {
		e.network.Revoke(s.name, stripe.Key{Flow: s.ours, Index: number})
	}
	for number := range s.sending {
		e.network.Recall(s.name, stripe.Key{Flow: s.theirs, Index: number})
	}
	delete(e.incoming, s.ours)
	delete(e.outgoing, remoteTransfer{s.name, s.theirs})
}
