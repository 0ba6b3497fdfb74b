package rendezvous

import (
	"container/heap"
	"time"
)

// timer is something to do at a later Tick.
type timer struct {
	at    time.Time
	order uint64 // decides between timers that are due together
	index int    // in the heap, or -1 once it has fired or been cancelled
	act   func()
}

// pending reports whether the timer, which may be nil, has yet to fire.
func (t *timer) pending() bool { return t != nil && t.index >= 0 }

// timers is a heap with the earliest first.
type timers []*timer

func (h timers) Len() int { return len(h) }

func (h timers) Less(i, j int) bool {
	if h[i].at.Equal(h[j].at) {
		return h[i].order < h[j].order
	}
	return h[i].at.Before(h[j].at)
}

func (h timers) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *timers) Push(item any) {
	t, _ := item.(*timer)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *timers) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	t.index = -1
	(*h)[last] = nil
	*h = (*h)[:last]
	return t
}

func (gs *Groups) after(delay time.Duration, act func()) *timer {
	gs.timersMade++
	t := &timer{at: gs.now.Add(delay), order: gs.timersMade, act: act}
	heap.Push(&gs.timers, t)
	if t.index == 0 {
		gs.network.Wake(t.at)
	}
	return t
}

// cancel accepts a timer that is nil, or has fired.
func (gs *Groups) cancel(t *timer) {
	if t.pending() {
		heap.Remove(&gs.timers, t.index)
	}
}

// Tick does what has come due. It is harmless at any other time.
func (gs *Groups) Tick(now time.Time) {
	gs.now = now
	for len(gs.timers) > 0 && !gs.timers[0].at.After(now) {
		due := gs.timers[0]
		gs.cancel(due)
		due.act()
	}
	if len(gs.timers) > 0 {
		gs.network.Wake(gs.timers[0].at)
	}
}
