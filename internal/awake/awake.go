// Package awake is a clock that stands still while this process does not run, as after SIGSTOP or in a frozen cgroup.
// It also stands still while the process is so overloaded that its goroutines wait long for a processor.
//
// Every wait after which another process is given up uses it in place of package time: whoever was not there to hear
// an answer cannot hold its absence against anyone. Deadlines that users set stay in real time.
//
// Its times fall behind real ones with every pause, so the two must not be compared. [Real] converts.
package awake

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// The process shows that it runs with a heartbeat.
	beatInterval = 200 * time.Millisecond
	// maxGap is the most that the clock advances without one, and so the most that a pause counts for.
	maxGap = 2 * beatInterval
)

// beat is the clock's state at one heartbeat. It is never changed.
type beat struct {
	at      time.Time     // real
	skipped time.Duration // in all pauses so far
	resumed time.Time     // when the last pause ended, on this clock
}

var (
	lastBeat atomic.Pointer[beat]
	starting sync.Once
)

// read returns the state that a heartbeat would have now, so it knows of a pause before the next real one does.
func read() beat {
	starting.Do(start)
	b := *lastBeat.Load()
	now := time.Now()
	if gap := now.Sub(b.at); gap > maxGap {
		b.skipped += gap - maxGap
		b.resumed = now.Add(-b.skipped)
	}
	b.at = now
	return b
}

func start() {
	lastBeat.Store(&beat{at: time.Now()})
	time.AfterFunc(beatInterval, heartbeat)
}

func heartbeat() {
	// A timer's goroutine runs ahead of those that wait for a processor. Going behind them makes a long backlog count as a
	// pause. Otherwise an overloaded daemon blames its peers for answers that it has yet to read, and dials them all again.
	runtime.Gosched()

	b := read()
	lastBeat.Store(&b)
	time.AfterFunc(beatInterval, heartbeat)
}

// Now returns the time on this clock.
func Now() time.Time {
	b := read()
	return b.at.Add(-b.skipped)
}

// Since returns how long this process has run since t, which came from Now.
func Since(t time.Time) time.Duration { return Now().Sub(t) }

// SincePause returns how long this process has run since it was last paused. It is years if it never was.
func SincePause() time.Duration { return Since(read().resumed) }

// Real returns the real time of t. One from before a pause is moved later by that pause.
func Real(t time.Time) time.Time { return t.Add(read().skipped) }
