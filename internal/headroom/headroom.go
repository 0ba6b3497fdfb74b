// Package headroom measures how much processor time this process could have beyond what it uses, and how much memory.
package headroom

import (
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	// interval is ten of the kernel's ticks. A sample that spans a rest says nothing of the time when data moves.
	interval, longestSample = 100 * time.Millisecond, 300 * time.Millisecond
)

// Meter is safe for concurrent use. Until its first sample, it takes every processor to be free.
type Meter struct {
	busy atomic.Uint64 // processors that are not spare, as the bits of a float64

	mu   sync.Mutex
	last sample
}

type sample struct {
	at        time.Time
	idle, own float64 // seconds
	counted   bool    // whether the kernel counts idle time at all: gVisor shows only zeros
}

// Spare returns a number of processors.
func (m *Meter) Spare() float64 { return allowed() - math.Float64frombits(m.busy.Load()) }

// allowed follows both the affinity and the container's quota.
func allowed() float64 { return float64(runtime.GOMAXPROCS(0)) }

// Sample should be called often while data moves, and only then.
func (m *Meter) Sample() error {
	if !m.mu.TryLock() {
		return nil
	}
	defer m.mu.Unlock()
	last := m.last
	if time.Since(last.at) < interval {
		return nil
	}
	var err error
	m.last, err = read()
	spare, elapsed := 0.0, m.last.at.Sub(last.at)
	if err == nil && elapsed > longestSample {
		return nil
	} else if err == nil {
		spare = spareBetween(last, m.last)
	}
	m.busy.Store(math.Float64bits(allowed() - max(spare, 0)))
	return err
}

func spareBetween(earlier, later sample) float64 {
	elapsed := later.at.Sub(earlier.at).Seconds()
	unused := allowed() - (later.own-earlier.own)/elapsed
	if !later.counted {
		return unused
	}
	return min(unused, (later.idle-earlier.idle)/elapsed)
}

func read() (sample, error) {
	s := sample{at: time.Now()}
	var usable unix.CPUSet
	var usage unix.Rusage
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return s, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return s, err
	}
	if err := unix.SchedGetaffinity(0, &usable); err != nil {
		return s, err
	}
	s.counted = stat.CPUTotal != procfs.CPUStat{}
	for number, times := range stat.CPU {
		if usable.IsSet(int(number)) {
			s.idle += times.Idle + times.Iowait
		}
	}
	err = unix.Getrusage(unix.RUSAGE_SELF, &usage)
	s.own = time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
	return s, err
}
