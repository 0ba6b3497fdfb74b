//go:build !race

// The race detector is too slow for thousands of handshakes on a small machine.

package daemon_test

import (
	"bytes"
	"os"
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

// The daemons share one machine, which their 4,032 handshakes overload. They must take that for no fault of their peers.
func TestSixtyFourDaemonsExchangeAllToAllAndThenLetTheirSocketsGo(t *testing.T) {
	const nodes, size = 64, 40_000 // too large to ride inline
	var limit unix.Rlimit
	Must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	if limit.Cur < 16_000 {
		giveUp := t.Skipf
		if os.Getenv("CI") != "" { // It must run everything.
			giveUp = t.Fatalf
		}
		giveUp("it needs 16,000 open files, and the limit is %d", limit.Cur)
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
