package client

// A client holds what a daemon that is killed would take with it: its input of each small collective until that is
// complete on every node, and which pieces of a reduction in place are final, since those have replaced their input.

import (
	"cmp"
	"slices"

	"p2pd/internal/proto"
)

// gotResult ends a collective whose input was inline.
func (d *Daemon) gotResult(op *operation, f proto.Result) {
	g, c := op.group, op.collective
	if f.Keep {
		g.keep(op)
	} else {
		g.noteWritten(c.number)
	}
	g.record.Stable = max(g.record.Stable, f.Stable)
	g.dropKept(g.record.Stable)

	copy(c.out.Data, f.Data)
	d.collectiveSucceeded(op)
}

// keep must come before the result overwrites the input.
func (g *Group) keep(op *operation) {
	f, _ := op.request.(proto.Collective)
	g.spare = append(g.spare[:0], op.collective.in.Data...)
	f.History, f.Held = proto.Completed, false
	f.Data, g.spare = g.spare, nil
	g.kept = slices.Insert(g.kept, g.keptThrough(f.Seq), f)
	g.keeps.Store(true)
}

// keptThrough returns how many of the kept collectives have at most that number.
func (g *Group) keptThrough(number uint64) int {
	count, _ := slices.BinarySearchFunc(g.kept, number+1, func(f proto.Collective, next uint64) int { return cmp.Compare(f.Seq, next) })
	return count
}

func (g *Group) dropKept(through uint64) {
	count := g.keptThrough(through)
	if count > 0 {
		g.spare = g.kept[0].Data
	}
	g.kept = slices.Delete(g.kept, 0, count)
	g.keeps.Store(len(g.kept) > 0)
}

// noteWritten records a collective that has given output, and cannot be run again. Nor can those before it, then.
func (g *Group) noteWritten(number uint64) {
	g.record.Written = max(g.record.Written, number)
	g.dropKept(number)
}

// noteEnd remembers an interrupted collective that has failed. It may have given output, so no daemon may go on past it.
func (g *Group) noteEnd(c *collective, err error) {
	if err != nil && c.history == proto.Interrupted {
		g.abandoned = cmp.Or(g.abandoned, c.number)
	}
}

// lastForgotten returns the number up to which a new daemon need not hear of collectives that have ended.
func (g *Group) lastForgotten() uint64 {
	last := g.collectives
	if len(g.kept) > 0 {
		last = g.kept[0].Seq - 1
	}
	if g.abandoned > 0 {
		last = min(last, g.abandoned-1)
	}
	return last
}

// postEnded tells a new daemon of the collectives between two numbers, which have all ended. It needs Daemon.writing.
func (g *Group) postEnded(after, before uint64) {
	next := g.keptThrough(after)
	for number := after + 1; number < before; number++ {
		if next < len(g.kept) && g.kept[next].Seq == number {
			g.daemon.writeLocked(nil, g.kept[next])
			next++
		} else {
			g.daemon.writeLocked(nil, proto.Abstain{Group: g.id, Seq: number, Reason: "it was given up while its daemon restarted"})
		}
	}
}

// placeInPlace places the output of a reduction that overwrites its input. It needs d.writing.
func (d *Daemon) placeInPlace(op *operation, f *proto.Collective) {
	c := op.collective
	c.inPlace = true
	d.freeMarks(c)
	f.Final = c.finalRanges
	f.Out = staged

	place, isShared := d.placeShared(c.out.Data)
	switch {
	case isShared:
		marks := d.placeBounced(&c.marks, &spans{size: proto.MarksSize(int64(len(c.out.Data)))})
		if marks != staged {
			clear(c.marks.memory)
			f.Out, f.Marks = place, marks
		}
	case len(c.finalRanges) == 0:
		// A bounced output replaces the whole tensor at the end, so it cannot leave final pieces out.
		f.Out = d.placeOutput(op, join([]Tensor{c.out}), maxBouncedCollective)
	}
}

// noteDrained follows the copies that the daemon has asked for.
func (c *collective) noteDrained(copies []proto.Copy) {
	for _, request := range copies {
		if request.Drain && c.inPlace {
			c.finalRanges = c.finalRanges.Add(request.Offset, request.Length)
		}
	}
}

// noteInterrupted follows the end of a daemon that may have begun the collective. It finishes the copies that were torn.
func (c *collective) noteInterrupted() {
	c.history = proto.Interrupted
	if c.marks.memory != nil {
		c.finalRanges = proto.Marks(c.marks.memory).Recover(c.finalRanges, c.out.Data, c.work.memory)
	}
}

// freeMarks may be repeated.
func (d *Daemon) freeMarks(c *collective) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.bounce.give(c.marks)
	c.marks = bounced{}
}
