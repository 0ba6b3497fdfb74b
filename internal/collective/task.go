package collective

import (
	"slices"

	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
	"p2pd/internal/stripe"
)

// offloadAbove is the size from which a reduction or a copy is worth another goroutine.
const offloadAbove = 32 << 10

// place is memory for one chunk: a slot of owner's work area, or if owner is nil, a tensor's own memory or the heap.
type place struct {
	memory []byte
	owner  *call
	at     int64
}

// task is a step that has begun.
type task struct {
	execution *execution
	step      schedule.Step
	weight    int64
	slots     []place

	inputs  []place // by step.In
	result  place
	outputs []place // by step.Out, for the local ones
	chunks  []int64 // by step.Out, for the others: the number in its stream
	awaited int     // inputs, and later outputs
}

type ticket struct {
	task  *task
	drain bool
}

// start begins a step, unless there is no room.
func (x *execution) start(step schedule.Step) bool {
	g := x.group
	t := &task{execution: x, step: step, awaited: 1}
	// Tensors that need no staging are held to the same window.
	for _, in := range step.In {
		if !in.Local {
			t.weight += x.plan.Slot
		}
	}
	if t.weight = max(t.weight, x.plan.Slot); g.held+t.weight > proto.WorkSize || !t.allocate() {
		t.keep(0)
		return false
	}
	if x.moved == 0 && len(x.tasks) == 0 {
		x.noteStart()
	}
	g.held, x.tasks[t] = g.held+t.weight, true
	t.chunks = make([]int64, len(step.Out))
	for i, out := range step.Out {
		if !out.Local {
			t.chunks[i] = x.stream(out.Index).number()
		}
	}
	for i, in := range step.In {
		if p := t.inputs[i]; !in.Local {
			t.awaited++
			x.stream(in.Index).expect(t, p.memory)
		} else if p.owner != nil {
			t.stage(p, in.Offset, false)
		}
	}
	t.gotInput()
	return true
}

// allocate finds memory for the inputs, the result and the local outputs, with as few copies between them as it can.
func (t *task) allocate() bool {
	x, step, ok := t.execution, t.step, true
	take := func(owner *call, size int64) place {
		if owner == nil {
			return place{memory: make([]byte, size)}
		}
		at, found := owner.work.Take(x.plan.Slot) // slots of one size cannot fragment a work area beyond use
		p := place{owner.work.Memory[at:][:size], owner, at}
		if ok = ok && found; found {
			t.slots = append(t.slots, p)
		}
		return p
	}
	// The result is best made where the first rank that needs it can have it.
	home := x.scratch
	if i := slices.IndexFunc(step.Out, func(out schedule.End) bool { return out.Local }); i >= 0 {
		if c := x.calls[step.Out[i].Index]; c.out.Staged {
			home = c
		} else {
			t.result.memory = c.out.Memory[step.Out[i].Offset:][:step.Size]
		}
	}
	t.inputs = make([]place, len(step.In))
	for i, in := range step.In {
		switch c := x.calls[in.Index]; {
		case in.Local && c.in.Staged:
			t.inputs[i] = take(c, step.Size)
		case in.Local:
			t.inputs[i].memory = c.in.Memory[in.Offset:][:step.Size]
		case !step.Computes() && t.result.memory != nil:
			t.inputs[i] = t.result
		default:
			t.inputs[i] = take(home, x.width(step.Size, in.Partial))
		}
	}
	size := x.width(step.Size, step.Partial)
	reusable := slices.IndexFunc(t.inputs, func(p place) bool { return home != nil && p.owner == home && int64(len(p.memory)) == size })
	switch {
	case !step.Computes():
		t.result = t.inputs[0]
	case t.result.memory != nil:
	case reusable >= 0:
		t.result = t.inputs[reusable]
	default:
		t.result = take(home, size)
	}
	t.outputs = make([]place, len(step.Out))
	for i, out := range step.Out {
		switch c := x.calls[out.Index]; {
		case !out.Local:
		case !c.out.Staged:
			t.outputs[i].memory = c.out.Memory[out.Offset:][:step.Size]
		case t.result.owner == c:
			t.outputs[i] = t.result
		default:
			t.outputs[i] = take(c, step.Size)
		}
	}
	return ok
}

func (t *task) stage(p place, offset int64, drain bool) {
	c := p.owner
	if c.tickets == nil {
		c.tickets = map[int64]ticket{}
	}
	c.lastTicket++
	c.tickets[c.lastTicket] = ticket{t, drain}
	t.awaited++
	c.rank.session.client.Stage(proto.Stage{Op: c.id, Ticket: c.lastTicket, Offset: offset, Length: t.step.Size, Slot: p.at, Drain: drain})
}

// Copied says that the client has filled or drained a slot.
func (s *Session) Copied(f proto.Copied) {
	c := s.calls[f.Op]
	if c == nil {
		return
	}
	if k, issued := c.tickets[f.Offset]; issued {
		if delete(c.tickets, f.Offset); k.drain {
			k.task.gaveOutput()
		} else {
			k.task.gotInput()
		}
		k.task.execution.settle()
	}
}

func (p place) is(other place) bool { return &p.memory[0] == &other.memory[0] }

func (t *task) gotInput() {
	if t.awaited--; t.awaited > 0 {
		return
	}
	x := t.execution
	copies := slices.ContainsFunc(t.outputs, func(p place) bool { return p.memory != nil && !p.is(t.result) })
	if !copies && !t.step.Computes() || t.step.Size <= offloadAbove {
		t.compute()
		t.deliver()
		return
	}
	x.group.engine.offload(func() {
		x.touching.RLock()
		defer x.touching.RUnlock()
		if !x.revoked {
			t.compute()
		}
	}, func() {
		if !x.revoked {
			t.deliver()
			x.settle()
		}
	})
}

func (t *task) compute() {
	if x := t.execution; t.step.Computes() {
		operands := make([]reduce.Operand, len(t.inputs))
		for i, p := range t.inputs {
			operands[i] = reduce.Operand{Data: p.memory, Partial: t.step.In[i].Partial}
		}
		x.fold(reduce.Operand{Data: t.result.memory, Partial: t.step.Partial}, operands)
	}
	for _, p := range t.outputs {
		if p.memory != nil && !p.is(t.result) {
			copy(p.memory, t.result.memory)
		}
	}
}

func (t *task) deliver() {
	x := t.execution
	needed := 0
	for i, slot := range t.slots {
		if slot.is(t.result) || slices.ContainsFunc(t.outputs, func(p place) bool { return p.owner == slot.owner && p.at == slot.at }) {
			t.slots[i], t.slots[needed] = t.slots[needed], slot
			needed++
		}
	}
	t.keep(needed)
	t.awaited = 1
	for i, out := range t.step.Out {
		if !out.Local {
			t.awaited++
			x.stream(out.Index).send(t, t.chunks[i])
		} else if p := t.outputs[i]; p.owner != nil {
			t.stage(p, out.Offset, true)
		}
	}
	t.gaveOutput()
}

func (t *task) gaveOutput() {
	if t.awaited--; t.awaited == 0 {
		t.execution.moved += t.step.Size
		t.finish()
	}
}

// keep frees all slots but the first so many.
func (t *task) keep(slots int) {
	x := t.execution
	for _, p := range t.slots[slots:] {
		p.owner.work.Give(p.at, x.plan.Slot)
		x.group.freed += x.plan.Slot
	}
	t.slots = t.slots[:slots]
}

func (t *task) finish() {
	g := t.execution.group
	g.held, g.freed = g.held-t.weight, g.freed+max(0, t.weight-int64(len(t.slots))*t.execution.plan.Slot)
	t.keep(0)
	delete(t.execution.tasks, t)
}

func (t *task) backing() stripe.Backing {
	if t.result.owner == nil {
		return stripe.Backing{}
	}
	return stripe.Backing{File: t.result.owner.work.File, Offset: t.result.at}
}
