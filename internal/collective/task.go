package collective

import (
	"slices"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
	"p2pd/internal/shm"
)

// offloadAbove is the size from which a reduction or a copy is worth another goroutine.
const offloadAbove = 32 << 10

// task is a step that has begun. It waits for its inputs, computes, and then waits until its outputs are drained and sent.
type task struct {
	execution *execution
	step      schedule.Step
	weight    int64
	crosses   bool // see crossing.go
	buffers

	indexes  []int64 // by step.Out, for those to other nodes: the chunk's in its flow
	hasRun   bool    // compute has; it is set under the execution's touching
	computed bool    // and deliver has too
	// These count what it waits for.
	inputsDue, drainsDue, sendsDue int
}

// start begins a step, unless there is no room.
func (e *execution) start(step schedule.Step) bool {
	g := e.group
	t := &task{execution: e, step: step, weight: e.weigh(step), crosses: e.crosses(step)}
	if g.held+t.weight > proto.WorkSize {
		return false
	}
	if t.crosses && !e.mayCross() {
		return false
	}
	if !t.allocate() {
		t.freeSlots(0)
		return false
	}

	if e.moved == 0 && len(e.tasks) == 0 {
		e.noteStart()
	}
	g.held += t.weight
	if t.crosses {
		g.crossing += e.plan.Slot
	}
	e.tasks[t] = true
	e.unrecorded++

	t.indexes = make([]int64, len(step.Out))
	for i, out := range step.Out {
		if !out.Local {
			t.indexes[i] = e.exchange(out.Index).number()
		}
	}
	t.askForInputs()
	return true
}

// weigh holds tensors that need no staging to the same window as those that do.
func (e *execution) weigh(step schedule.Step) int64 {
	var arriving int64
	for _, in := range step.In {
		if !in.Local {
			arriving++
		}
	}
	return max(arriving, 1) * e.plan.Slot
}

func (t *task) askForInputs() {
	e := t.execution
	for i, in := range t.step.In {
		buffer := t.inputs[i]
		switch {
		case !in.Local:
			landed := e.exchange(in.Index).expect(t, buffer.Memory)
			if !landed {
				t.inputsDue++
			}
		case buffer.owner != nil:
			buffer.owner.copies.Ask(e.group.owner, flow.Fill, buffer.Slot, in.Offset, t)
			t.inputsDue++
		}
	}
	if t.inputsDue == 0 {
		t.run()
	}
}

// copied says that a client has filled one of the task's slots, or drained one.
func (t *task) copied() {
	if t.execution.halted {
		return
	}
	if t.computed {
		t.drainsDue--
		t.noteDrained()
	} else {
		t.gotInput()
	}
	t.execution.settle()
}

func (t *task) gotInput() {
	t.inputsDue--
	if t.inputsDue == 0 {
		t.run()
	}
}

// run delivers nothing if it meets a hole. That client is being dropped, which fails the collective.
func (t *task) run() {
	e := t.execution
	hasWork := t.step.Computes() || slices.ContainsFunc(t.outputs, t.needsCopy)
	if !hasWork || t.step.Size <= offloadAbove {
		hole := shm.Try(t.compute)
		if hole == nil {
			t.deliver()
		}
		return
	}
	e.group.engine.runtime.Go(t.runUnlocked)
}

// runUnlocked lets a group's reductions and copies use as many cores as there are.
func (t *task) runUnlocked() {
	e := t.execution
	var hole error
	e.touching.RLock()
	if !e.halted {
		hole = shm.Try(t.compute)
	}
	e.touching.RUnlock()

	e.group.owner.Lock()
	defer e.group.owner.Unlock()
	if !e.halted && hole == nil {
		t.deliver()
		e.settle()
	}
}

func (t *task) needsCopy(output buffer) bool { return output.Memory != nil && !output.is(t.result) }

func (t *task) compute() {
	if t.step.Merges {
		t.merge()
	} else if t.step.Computes() {
		operands := make([]reduce.Operand, len(t.inputs))
		for i, input := range t.inputs {
			operands[i] = reduce.Operand{Data: input.Memory, Partial: t.step.In[i].Partial}
		}
		t.execution.fold(reduce.Operand{Data: t.result.Memory, Partial: t.step.Partial}, operands)
	}
	t.copyOutputs()
	t.hasRun = true
}

// deliver passes the result on.
func (t *task) deliver() {
	e := t.execution
	t.computed = true
	t.noteWritten(true)
	t.freeInputs()
	for i, out := range t.step.Out {
		output := t.outputs[i]
		switch {
		case !out.Local:
			t.sendsDue++
			e.exchange(out.Index).send(t, t.indexes[i])
		case output.owner != nil:
			t.drainsDue++
			output.owner.copies.Ask(e.group.owner, flow.Drain, output.Slot, out.Offset, t)
		}
	}
	t.noteDrained()
}

func (t *task) noteDrained() {
	if t.drainsDue == 0 {
		t.execution.unrecorded--
		t.finishIfDone()
	}
}

func (t *task) sent() {
	t.sendsDue--
	t.finishIfDone()
}

func (t *task) finishIfDone() {
	if t.drainsDue == 0 && t.sendsDue == 0 {
		t.execution.moved += t.step.Size
		t.finish()
	}
}

func (t *task) finish() {
	e, g := t.execution, t.execution.group
	g.held -= t.weight
	if t.crosses {
		g.crossing -= e.plan.Slot
	}
	g.freed += max(0, t.weight-int64(len(t.slots))*e.plan.Slot)
	t.freeSlots(0)
	delete(e.tasks, t)
}
