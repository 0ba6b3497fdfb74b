package collective

import (
	"slices"

	"p2pd/internal/flow"
	"p2pd/internal/schedule"
)

// buffer is memory for one chunk: a slot of owner's work area, or if owner is nil, a tensor's own memory or the heap.
type buffer struct {
	flow.Slot
	owner *call
}

func (b buffer) is(other buffer) bool {
	return b.Memory != nil && other.Memory != nil && &b.Memory[0] == &other.Memory[0]
}

func unstaged(memory []byte) buffer { return buffer{Slot: flow.Slot{Memory: memory}} }

// buffers is a task's memory.
type buffers struct {
	inputs  []buffer // by step.In
	result  buffer
	outputs []buffer // by step.Out, for the local ones

	slots []buffer // those of all that it has taken from work areas
	short bool     // one could not be had
}

// allocate finds memory for the inputs, the result and the local outputs, with as few copies between them as it can.
func (t *task) allocate() bool {
	home, direct := t.resultHome()
	t.allocateInputs(home, direct)
	if t.short {
		return false
	}
	t.allocateResult(home, direct)
	t.allocateOutputs()
	return !t.short
}

// resultHome says where the result is best made: where the first rank that needs it can have it. That is directly in its
// output, or else in its work area. A marked output comes first, and never gets it directly: see final.go.
func (t *task) resultHome() (home *call, direct []byte) {
	e := t.execution
	marked := slices.IndexFunc(t.step.Out, func(out schedule.End) bool { return out.Local && e.calls[out.Index].isMarked() })
	if marked >= 0 {
		return e.calls[t.step.Out[marked].Index], nil
	}
	first := slices.IndexFunc(t.step.Out, func(out schedule.End) bool { return out.Local })
	if first < 0 {
		return e.scratch, nil
	}
	out := t.step.Out[first]
	c := e.calls[out.Index]
	if c.out.Staged {
		return c, nil
	}
	return e.scratch, c.out.Memory[out.Offset:][:t.step.Size]
}

func (t *task) allocateInputs(home *call, direct []byte) {
	e, step := t.execution, t.step
	t.inputs = make([]buffer, len(step.In))
	for i, in := range step.In {
		switch {
		case in.Local && e.calls[in.Index].in.Staged:
			t.inputs[i] = t.take(e.calls[in.Index], step.Size)
		case in.Local:
			t.inputs[i] = unstaged(e.calls[in.Index].in.Memory[in.Offset:][:step.Size])
		case !step.Computes() && direct != nil:
			t.inputs[i] = unstaged(direct)
		default:
			t.inputs[i] = t.take(home, e.width(step.Size, in.Partial))
		}
	}
}

func (t *task) allocateResult(home *call, direct []byte) {
	size := t.execution.width(t.step.Size, t.step.Partial)
	reusable := slices.IndexFunc(t.inputs, func(input buffer) bool {
		return home != nil && input.owner == home && int64(len(input.Memory)) == size
	})
	switch {
	case !t.step.Computes():
		t.result = t.inputs[0]
	case direct != nil:
		t.result = unstaged(direct)
	case reusable >= 0:
		t.result = t.inputs[reusable]
	default:
		t.result = t.take(home, size)
	}
}

func (t *task) allocateOutputs() {
	t.outputs = make([]buffer, len(t.step.Out))
	for i, out := range t.step.Out {
		if !out.Local {
			continue
		}
		c := t.execution.calls[out.Index]
		switch {
		case !c.out.Staged:
			t.outputs[i] = unstaged(c.out.Memory[out.Offset:][:t.step.Size])
		case t.result.owner == c:
			t.outputs[i] = t.result
		default:
			t.outputs[i] = t.take(c, t.step.Size)
		}
	}
}

// take returns a slot of a rank's work area. A collective's slots have one size and are aligned to it, so it can use
// the whole area once the collectives before it have ended.
func (t *task) take(owner *call, size int64) buffer {
	if owner == nil {
		return unstaged(make([]byte, size))
	}
	slotSize := t.execution.plan.Slot
	slot, found := flow.TakeSlot(owner.work, slotSize, slotSize, size)
	if !found {
		t.short = true
		return buffer{}
	}
	t.slots = append(t.slots, buffer{slot, owner})
	return buffer{slot, owner}
}

// freeInputs keeps only the slots that hold the result.
func (t *task) freeInputs() {
	kept := 0
	for i, slot := range t.slots {
		if slot.is(t.result) || slices.ContainsFunc(t.outputs, slot.is) {
			t.slots[i], t.slots[kept] = t.slots[kept], slot
			kept++
		}
	}
	t.freeSlots(kept)
}

// freeSlots frees all but the first so many.
func (t *task) freeSlots(kept int) {
	e := t.execution
	for _, slot := range t.slots[kept:] {
		slot.Free()
		e.group.freed += e.plan.Slot
	}
	t.slots = t.slots[:kept]
}
