package collective

// A reduction in place destroys its input, so its client must know which pieces are final. If it drains the output, it
// does. If the daemon writes the output, a kill can tear the copy. So such a piece is made in a slot, marked with that
// slot, copied, and marked as done. After a crash the client finishes what was marked.
//
// It then posts the call again with those ranges. On one node, each piece is either final for some rank, and is copied
// from there, or is untouched for all, and is reduced. The ranges of several nodes are not shared, so they fail the group.

import (
	"errors"
	"slices"

	"p2pd/internal/proto"
	"p2pd/internal/schedule"
)

// checkRecords takes what a large call says of its final pieces.
func (c *call) checkRecords(f proto.Collective) (err error) {
	if !f.Final.Within(c.outSize) {
		return errors.New("its final ranges are not in order inside its output")
	}
	c.final = f.Final
	isMarked := f.Marks.Where != proto.Inline
	if (isMarked || len(c.final) > 0) && !c.kind.Reduces() {
		return errors.New("only a reduction has final ranges or marks")
	}
	if !isMarked {
		return nil
	}
	if c.out.Staged || f.Marks.Offset%proto.MarkSize != 0 {
		return errors.New("marks must be aligned, and are for an output in a region")
	}
	c.marks, err = c.rank.session.regions.Locate(f.Marks, proto.MarksSize(c.outSize), nil)
	return err
}

func (c *call) isMarked() bool { return c.marks.Memory != nil }

// omitFinal rewrites the steps of a level whose pieces are final for some rank.
func (e *execution) omitFinal(steps []schedule.Step) []schedule.Step {
	needed := steps[:0]
	for _, step := range steps {
		isFinal := func(out schedule.End) bool {
			return out.Local && e.calls[out.Index].final.Covers(out.Offset, step.Size)
		}
		holder := slices.IndexFunc(step.Out, isFinal)
		if holder >= 0 {
			// Only an all-reduce has a second output. The holder's input is its output.
			step.In = []schedule.End{step.Out[holder]}
			step.Out = slices.DeleteFunc(slices.Clone(step.Out), isFinal)
		}
		if len(step.Out) > 0 {
			needed = append(needed, step)
		}
	}
	return needed
}

// copyOutputs gives the result to the ranks here. One that is marked comes first, since any other may be torn.
func (t *task) copyOutputs() {
	home := t.result.owner
	for i, out := range t.step.Out {
		if out.Local && home != nil && out.Index == home.rank.number {
			t.copyOutput(i)
		}
	}
	for i, out := range t.step.Out {
		if out.Local && (home == nil || out.Index != home.rank.number) {
			t.copyOutput(i)
		}
	}
}

func (t *task) copyOutput(i int) {
	out, output := t.step.Out[i], t.outputs[i]
	if !t.needsCopy(output) {
		return
	}
	c := t.execution.calls[out.Index]
	marks := proto.Marks(c.marks.Memory)
	if c.isMarked() && t.result.owner == c {
		marks.SetInSlot(out.Offset, t.step.Size, t.result.Offset())
	}
	copy(output.Memory, t.result.Memory)
	if c.isMarked() {
		marks.SetDone(out.Offset, t.step.Size)
	}
}
