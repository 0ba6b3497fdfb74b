//go:build !race

// The race detector allocates.

package daemon_test

import (
	"cmp"
	"maps"
	"runtime"
	"slices"
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// allocations counts by call stack, which is the names of its functions, one a line.
type allocations map[string]int64

// allocationsSoFar reads the heap profile, which misses none while runtime.MemProfileRate is 1.
func allocationsSoFar(t *testing.T) allocations {
	runtime.GC() // It publishes the profile.
	records := make([]runtime.MemProfileRecord, 1<<15)
	count, fits := runtime.MemProfile(records, true)
	if !fits {
		t.Fatalf("the heap profile has %d records", count)
	}

	counts := allocations{}
	for _, record := range records[:count] {
		var stack strings.Builder
		frames := runtime.CallersFrames(record.Stack())
		for more := true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			stack.WriteString(frame.Function + "\n")
		}
		counts[stack.String()] += record.AllocObjects
	}
	return counts
}

func allocationsDuring(t *testing.T, work func()) allocations {
	before := allocationsSoFar(t)

	usualRate := runtime.MemProfileRate
	runtime.MemProfileRate = 1
	defer func() { runtime.MemProfileRate = usualRate }()
	work()
	runtime.GC()
	runtime.MemProfileRate = usualRate

	counts := allocationsSoFar(t)
	for stack, count := range before {
		counts[stack] -= count
	}
	return counts
}

// take removes and returns those whose stack has any of the given names.
func (a allocations) take(names ...string) allocations {
	taken := allocations{}
	for stack, count := range a {
		if slices.ContainsFunc(names, func(name string) bool { return strings.Contains(stack, name) }) {
			taken[stack] = count
			delete(a, stack)
		}
	}
	return taken
}

func (a allocations) total() (total int64) {
	for _, count := range a {
		total += count
	}
	return total
}

func (a allocations) commonest() string {
	return slices.MaxFunc(slices.Collect(maps.Keys(a)), func(x, y string) int { return cmp.Compare(a[x], a[y]) })
}

func TestChunksOnPlainTCPCostNoAllocation(t *testing.T) {
	const size, chunks = 256 << 20, 4096
	config := daemon.Config{Plaintext: true, Links: 4}
	config.Chunks.Min, config.Chunks.Max = size/chunks/2, size/chunks
	g := Start(t, 2, config).Group("job", 0, 1)
	memory, err := client.Alloc(2 * size)
	Must(t, err)
	defer memory.Close()
	transfer := func() { cross(t, g, memory.Bytes()[:size], memory.Bytes()[size:]) }

	transfer() // This opens the links, and grows the queues.
	all := allocationsDuring(t, transfer)

	// These goroutines handle the chunks. The others run by the clock, so they allocate more on a slower machine.
	counts := all.take("link.(*link).run", "session.(*session).serveFrame", "client.(*Daemon).read")
	// One credit covers a quarter of the window. It is copied once, and TLS allocates to read it and its acknowledgement.
	credits := counts.take("stripe.(*Control).Send", "crypto/tls.")

	t.Logf("%d chunks took %d allocations for credits, and %d others", chunks, credits.total(), counts.total())
	if credits.total() == 0 {
		t.Fatal("not even the credits were counted, so the names of the functions are out of date")
	}
	if credits.total() > chunks/4 {
		t.Errorf("credits take too many, most of all in\n%s", credits.commonest())
	}
	// The rest is the cost of one message, and of queues that grow to their bounds.
	if counts.total() > chunks/16 {
		t.Errorf("chunks take too many, most of all in\n%s", counts.commonest())
	}
}
