package collective

// A group's steps begin in one order on every node: by collective, and then as its plan lists them. A step takes all
// of its memory when it begins, and credits all of its senders at once. Each group has work areas of its own, so the
// oldest unfinished steps always have memory everywhere, and no other group or message can hold them up.

import (
	"slices"
	"sync"

	"p2pd/internal/proto"
	"p2pd/internal/schedule"
)

// refill is how much must be freed before more steps begin, so that one credit covers several chunks.
// It is under a tenth of a work area, which package schedule guarantees to come free.
const refill = proto.WorkSize / 16

// execution is a run whose payloads go over the data links.
type execution struct {
	*run
	plan    schedule.Plan
	level   int             // the next to be listed
	steps   []schedule.Step // of the level before that
	begun   int             // how many of them
	tasks   map[*task]bool
	scratch *call // whose work area holds what belongs to no rank; nil if none has one
	moved   int64

	// Offloaded work touches memory only under touching, and not once revoked is set.
	touching sync.RWMutex
	revoked  bool
}

func (r *run) execute() {
	g := r.group
	x := &execution{run: r, plan: schedule.Bulk(r.spec(), g.Placement, g.node, proto.WorkSize), tasks: map[*task]bool{}}
	for _, rank := range slices.Backward(g.local()) {
		if c := r.calls[rank]; c.work != nil {
			x.scratch = c
		}
	}
	r.execution, g.executing = x, append(g.executing, x)
	g.pump()
}

// halt takes all of the run's memory back from the links and from offloaded work.
func (r *run) halt() {
	for node := range r.peers {
		if s := r.peers[node].stream; s != nil {
			s.close()
			r.peers[node].stream = nil
		}
	}
	x := r.execution
	if x == nil {
		return
	}
	x.touching.Lock()
	x.revoked = true
	x.touching.Unlock()
	for t := range x.tasks {
		t.finish()
	}
	r.execution, r.group.executing = nil, slices.DeleteFunc(r.group.executing, func(other *execution) bool { return other == x })
}

// pump begins every step for which there is room, and ends the runs that have none left.
func (g *group) pump() {
	for i := 0; i < len(g.executing); {
		x := g.executing[i]
		whole := x.begin()
		for node := range x.peers {
			if s := x.peers[node].stream; s != nil {
				s.credit()
			}
		}
		switch {
		case !whole:
			g.freed = 0
			return
		case len(x.tasks) == 0:
			x.succeed()
		default:
			i++
		}
	}
}

// begin reports whether every step has begun.
func (x *execution) begin() bool {
	for {
		for ; x.begun < len(x.steps); x.begun++ {
			if !x.start(x.steps[x.begun]) {
				return false
			}
		}
		if x.level == x.plan.Levels {
			return true
		}
		x.steps, x.begun = x.plan.Level(x.steps[:0], x.level), 0
		x.level++
	}
}

// settle follows each event that may have ended a task.
func (x *execution) settle() {
	g := x.group
	if len(x.tasks) == 0 && x.level == x.plan.Levels && x.begun == len(x.steps) {
		x.succeed()
	} else if g.freed < refill && len(x.tasks) > 0 {
		return
	}
	g.pump()
	g.advance()
}
