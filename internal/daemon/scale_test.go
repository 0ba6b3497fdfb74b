//go:build !race

// The race detector is too slow for thousands of handshakes on a small machine.

package daemon_test

import (
	"bytes"
	"os"
	"testing"

	"golang.org/x/sync/errgroup"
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

// joinInTurn forms a group with a rank for each client. A claim opens a link to every node, and the next claim waits for those.
//
// These daemons share one machine. If 64 claimed at once, their 4,032 handshakes would take it longer than a handshake may
// last. They would time out together and be tried again together, until the nodes gave each other up.
func joinInTurn(t *testing.T, clients []*client.Daemon) []*client.Group {
	ranks := make([]*client.Group, len(clients))
	joining, ctx := errgroup.WithContext(t.Context())
	for rank, d := range clients {
		joining.Go(func() (err error) {
			ranks[rank], err = d.Group(ctx, "all", rank, len(clients))
			return err
		})
		Await(t, "a link to every other node", func() bool {
			status, err := d.Status(t.Context(), "")
			Must(t, err)
			return len(status.Links) == len(clients)-1
		})
	}
	Must(t, joining.Wait())
	return ranks
}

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

	// With a short Idle the first links would close before the last claim, and all open again at once when the group forms.
	cluster := Start(t, nodes, daemon.Config{})
	var clients []*client.Daemon
	for node := range nodes {
		clients = append(clients, cluster.Connect(node))
	}
	atRest := openFiles(t)
	g := joinInTurn(t, clients)

	noise := Noise(size+nodes*nodes, 1)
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

	// The ranks leave in turn too, since each tells all the others.
	last := g[nodes-1]
	for _, rank := range g[:nodes-1] {
		Must(t, rank.Close())
		_, err := last.Recv(Context(t), rank.Rank(), 0)
		Fails(t, err, client.ErrPeerLost, "has left")
	}
	Must(t, last.Close())

	const gossiping = 1 // Each node may have a connection for gossip open.
	Await(t, "the links to close", func() bool { return openFiles(t) <= atRest+nodes*gossiping })
	t.Logf("%d open files at first, %d at most and %d at last", atRest, most, openFiles(t))
}
