//go:build !race

// The race detector is too slow for thousands of handshakes on a small machine, and allocates.

package daemon_test

import (
	"bytes"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func openFiles(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	Must(t, err)
	return len(entries)
}

func TestSixtyFourDaemonsExchangeAllToAllAndThenLetTheirSocketsGo(t *testing.T) {
	const nodes, size = 64, 40_000 // too large to ride inline
	var limit unix.Rlimit
	if Must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)); limit.Cur < 16_000 {
		t.Skipf("it needs 16,000 open files, and the limit is %d", limit.Cur)
	}
	cluster := Start(t, nodes, daemon.Config{Idle: time.Second})
	idle := openFiles(t)
	placement := make([]int, nodes)
	for i := range placement {
		placement[i] = i
	}
	g, noise := cluster.Group("all", placement...), Noise(size+nodes*nodes, 1)
	memory, err := client.Alloc(2 * nodes * size)
	Must(t, err)
	defer memory.Close()
	most := 0
	for shift := 1; shift < nodes; shift++ {
		ctx := Context(t)
		var futures []*client.Future
		buffers := func(rank int) (out, in []byte) {
			return memory.Bytes()[2*rank*size:][:size], memory.Bytes()[(2*rank+1)*size:][:size]
		}
		for from := range nodes {
			to := (from + shift) % nodes
			out, _ := buffers(from)
			_, in := buffers(to)
			copy(out, noise[from*nodes+to:])
			futures = append(futures, g[from].Isend(ctx, to, 0, client.Tensor{Data: out}), g[to].Irecv(ctx, from, 0, client.Tensor{Data: in}))
		}
		for _, f := range futures {
			_, err := f.Wait()
			Must(t, err)
		}
		for from := range nodes {
			to := (from + shift) % nodes
			if _, in := buffers(to); !bytes.Equal(in, noise[from*nodes+to:][:size]) {
				t.Fatalf("rank %d got the wrong bytes from rank %d", to, from)
			}
		}
		most = max(most, openFiles(t))
	}
	for _, group := range g {
		Must(t, group.Close())
	}
	const perClient = 4 // both ends of its socket, its pidfd, and one for gossip that is under way
	Await(t, "the links to close", func() bool { return openFiles(t) <= idle+perClient*nodes })
	t.Logf("%d open files at first, %d at most and %d at last", idle, most, openFiles(t))
}

func TestChunksOnPlainTCPCostNoAllocation(t *testing.T) {
	const size, chunks = 64 << 20, 1024
	config := daemon.Config{Plaintext: true, Links: 4}
	config.Chunks.Min, config.Chunks.Max = size/chunks/2, size/chunks
	g := Start(t, 2, config).Group("job", 0, 1)
	memory, err := client.Alloc(2 * size)
	Must(t, err)
	defer memory.Close()
	fewest := uint64(1 << 60)
	for try := 0; try < 50 && fewest > chunks/2; try++ { // credits, ticks and gossip allocate too, and more on a busy machine
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		cross(t, g, memory.Bytes()[:size], memory.Bytes()[size:])
		runtime.ReadMemStats(&after)
		fewest = min(fewest, after.Mallocs-before.Mallocs)
	}
	if t.Logf("%d allocations for %d chunks", fewest, chunks); fewest > chunks/2 {
		t.Fail()
	}
}
