//go:build !race

// The race detector is too slow for so many handshakes on a small machine.

package client_test

import (
	"bytes"
	"context"
	"slices"
	"testing"
	"time"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// onAll starts something on every rank, and returns how each has ended.
func onAll(groups []*client.Group, start func(rank int, g *client.Group) *client.Future) []error {
	var futures []*client.Future
	for rank, g := range groups {
		futures = append(futures, start(rank, g))
	}
	var errs []error
	for _, f := range futures {
		errs = append(errs, failure(f))
	}
	return errs
}

// So many nodes agree along a tree, of which nodes 0 and 1 are the inner ones.
func TestCollectivesOnThirtyTwoDaemons(t *testing.T) {
	const nodes, ranks = 32, 34
	placement := make([]int, ranks)
	for rank := range placement {
		placement[rank] = rank % nodes
	}
	groups, ctx := Start(t, nodes, daemon.Config{}).Group("job", placement...), Context(t)
	allSucceed := func(t *testing.T, want func(rank int) []byte, start func(rank int, g *client.Group, out client.Tensor) *client.Future) {
		t.Helper()
		outs := make([][]byte, ranks)
		errs := onAll(groups, func(rank int, g *client.Group) *client.Future {
			outs[rank] = make([]byte, len(want(rank)))
			return start(rank, g, int32s(outs[rank]))
		})
		for rank, err := range errs {
			Must(t, err)
			if !bytes.Equal(outs[rank], want(rank)) {
				t.Fatalf("rank %d has a wrong result", rank)
			}
		}
	}
	allReduce := func(t *testing.T, count int) {
		t.Helper()
		sum := ramp(0, count, ranks*(ranks-1)/2)
		allSucceed(t, func(int) []byte { return sum }, func(rank int, g *client.Group, out client.Tensor) *client.Future {
			return g.IAllReduce(ctx, out, int32s(ramp(0, count, rank)), client.Sum)
		})
	}

	t.Run("payloads ride along the tree", func(t *testing.T) {
		allReduce(t, 100)
		allSucceed(t, func(int) []byte { return ramp(0, 2*ranks, 1) }, func(rank int, g *client.Group, out client.Tensor) *client.Future {
			return g.IAllGather(ctx, out, int32s(ramp(2*rank, 2, 1)), nil)
		})
		allSucceed(t, func(rank int) []byte { return ramp(2*rank, 2, 20) }, func(rank int, g *client.Group, out client.Tensor) *client.Future {
			return g.IScatter(ctx, out, int32s(ramp(0, 2*ranks, rank)), 20, nil)
		})
	})
	t.Run("chunks follow the agreement", func(t *testing.T) { allReduce(t, 600_000) })

	t.Run("a leaf that calls something else is named on every rank", func(t *testing.T) {
		for _, err := range onAll(groups, func(rank int, g *client.Group) *client.Future {
			if rank == 30 {
				return g.IBarrier(ctx)
			}
			return g.IAllReduce(ctx, int32s(ramp(0, 1, 1)), int32s(ramp(0, 1, 1)), client.Sum)
		}) {
			Fails(t, err, client.ErrMismatch, `rank 30 on node "n30" calls barrier`)
		}
		allReduce(t, 1)
	})
	t.Run("so are two leaves whose counts differ", func(t *testing.T) {
		for _, err := range onAll(groups, func(rank int, g *client.Group) *client.Future {
			sends, receives, in := make([]int64, ranks), make([]int64, ranks), int32s([]byte{})
			if rank == 30 {
				sends[5], in = 1, int32s(ramp(0, 1, 1))
			}
			return g.IAllToAll(ctx, int32s([]byte{}), in, sends, receives)
		}) {
			Fails(t, err, client.ErrMismatch, `rank 30 on node "n30" sends 1 int32 to rank 5`)
		}
		allReduce(t, 1)
	})
	t.Run("a timeout names the rank that is missing", func(t *testing.T) {
		const late, impatient = 25, 7
		var waiting []*client.Future
		for rank, g := range groups {
			if rank != late && rank != impatient {
				waiting = append(waiting, g.IBarrier(ctx))
			}
		}
		soon, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		timeout := groups[impatient].Barrier(soon)
		Fails(t, timeout, context.DeadlineExceeded, "rank 25")
		expectCulprit(t, timeout, context.DeadlineExceeded, late, "n25")
		for _, f := range append(waiting, groups[late].IBarrier(ctx)) {
			Fails(t, failure(f), nil, "timed out")
		}
		allReduce(t, 1)
	})
	t.Run("a leaf that leaves ends the next collective", func(t *testing.T) {
		Must(t, groups[29].Close())
		for _, err := range onAll(slices.Delete(groups, 29, 30), func(_ int, g *client.Group) *client.Future { return g.IBarrier(ctx) }) {
			Fails(t, err, client.ErrPeerLost, "rank 29", "has left")
			expectCulprit(t, err, client.ErrPeerLost, 29, "n29")
		}
	})
}
