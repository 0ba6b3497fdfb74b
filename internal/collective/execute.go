package collective

// A group's steps begin in one order on every node: by collective, and then as its plan lists them. A step takes all
// of its memory when it begins, and credits all of its senders at once. Each group has work areas of its own, so the
// oldest unfinished steps always have memory everywhere, and no other group or message can hold them up. A small work
// area is enough for that. A large one only lets more steps be under way at once.

import (
	"maps"
	"slices"
	"sync"

	"p2pd/internal/proto"
	"p2pd/internal/schedule"
)

const (
	// refill is how much must be freed before more steps begin, so that one credit covers several chunks.
	// Far more than that comes free in a large work area, but not in a small one.
	refill = proto.WorkSize / 16
	// promptAbove is how much of a work area may be in use before steps come to wait for receipts.
	promptAbove = proto.WorkSize / 4
)

// execution is a run whose payloads go over the data links.
type execution struct {
	*run
	plan    schedule.Plan
	sites   []int           // see schedule.Spec
	level   int             // the next to be listed
	steps   []schedule.Step // of the level before that
	begun   int             // how many of them
	scratch *call           // whose work area holds what belongs to no rank; nil if none has one
	cramped bool            // some rank here has a small work area
	resumes bool            // some pieces are final already
	saving  bool            // the clients have been given the outputs that are inline
	moved   int64

	tasks      map[*task]bool
	unrecorded int // tasks, and then inline calls, whose outputs are not yet in the clients' memory

	// Work on other goroutines touches memory only under touching, and not once halted is set.
	touching sync.RWMutex
	halted   bool
}

// width returns into how many pieces the paths to the neighbours want a block cut.
func (g *group) width() (widest int) {
	for _, node := range g.neighbors {
		widest = max(widest, g.engine.path.Width(g.Names[node]))
	}
	return min(widest, schedule.MaxWidth)
}

func (r *run) execute(verdict vote) {
	g, spec := r.group, r.spec()
	if !r.canBeFinal(verdict.final) {
		r.fail(failure{code: proto.Aborted, reason: "it cannot go on after a daemon's restart: some rank's record of its finished parts does not fit the call"})
		return
	}
	spec.Width, spec.Final = verdict.width, verdict.final
	spec.Sites, spec.Distant = r.sites(verdict.near), verdict.distant
	e := &execution{run: r, plan: schedule.Bulk(spec, g.Placement, g.node), sites: spec.Sites, tasks: map[*task]bool{}, resumes: len(spec.Final) > 0}
	for _, rank := range slices.Backward(g.local()) {
		c := r.calls[rank]
		if c.work != nil {
			e.scratch = c
			e.cramped = e.cramped || len(c.work.Memory) < proto.WorkSize
		}
	}
	r.execution = e
	g.executing = append(g.executing, e)
	g.pump()
}

// halt takes all of the run's memory back from the links and from other goroutines.
func (r *run) halt() {
	for _, x := range r.exchanges {
		x.close()
	}
	r.exchanges = nil

	e, g := r.execution, r.group
	if e == nil {
		return
	}
	e.touching.Lock()
	e.halted = true
	e.touching.Unlock()
	for t := range e.tasks {
		if t.hasRun && !t.computed {
			t.noteWritten(false)
		}
		t.finish()
	}
	r.execution = nil
	g.executing = slices.DeleteFunc(g.executing, func(other *execution) bool { return other == e })
}

// pump begins every step for which there is room.
func (g *group) pump() {
	for i := 0; i < len(g.executing); {
		e := g.executing[i]
		if !e.allBegun() {
			e.begin()
			e.credit()
		}
		if !e.allBegun() {
			g.freed, g.cramped = 0, e.cramped || e.isPaced()
			return
		}
		e.checkRecorded()
		if !e.halted { // otherwise it has left the list
			i++
		}
	}
}

func (e *execution) allBegun() bool { return e.level == e.plan.Levels && e.begun == len(e.steps) }

func (e *execution) begin() {
	for !e.allBegun() {
		switch {
		case e.begun == len(e.steps):
			e.steps, e.begun = e.plan.Level(e.steps[:0], e.level), 0
			e.level++
			if e.resumes {
				e.omitFinalOutputs()
			}
		case e.start(e.steps[e.begun]):
			e.begun++
		default:
			return
		}
	}
}

func (e *execution) credit() {
	for _, node := range slices.Sorted(maps.Keys(e.exchanges)) {
		e.exchanges[node].credit()
	}
}

func (e *execution) checkRecorded() {
	if e.allBegun() && e.unrecorded == 0 && !e.saving {
		e.saveInlineOutputs()
	}
	if e.allBegun() && e.unrecorded == 0 && !e.records.own {
		e.noteRecorded()
	}
}

// settle follows each event that may have ended a task.
func (e *execution) settle() {
	g := e.group
	e.checkRecorded()
	hasRoom := g.freed >= refill || g.cramped && g.freed > 0
	if e.halted || hasRoom || len(e.tasks) == 0 {
		g.pump()
		g.advance()
	}
}
