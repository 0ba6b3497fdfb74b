package client_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// Node 1 is the parent of nodes 17 and 18. Ranks 19 and 20 share nodes 18 and 0.
func TestCollectivesAlongATree(t *testing.T) {
	t.Parallel()
	const nodes = 19
	var placement []int
	for node := range nodes {
		placement = append(placement, node)
	}
	cluster := Start(t, nodes, daemon.Config{})
	g := cluster.Group("job", append(placement, 18, 0)...)

	t.Run("every rank that waits names those that are missing", func(t *testing.T) {
		ctx, cancel := context.WithCancel(Context(t))
		defer cancel()
		missing := []int{1, 5, 19}
		var barriers []*client.Future
		for rank, group := range g {
			if !slices.Contains(missing, rank) {
				barriers = append(barriers, group.IBarrier(ctx))
			}
		}

		const names = `rank 1 on node "n1", rank 5 on node "n5", rank 19 on node "n18" have not called it`
		for _, node := range []int{0, 9, 17, 18} {
			cluster.AwaitStatus(node, "the missing ranks", func(s client.Status) bool { return strings.Contains(fmt.Sprint(s), ": "+names) })
		}
		for _, rank := range missing {
			barriers = append(barriers, g[rank].IBarrier(ctx))
		}
		for _, barrier := range barriers {
			Must(t, failure(barrier))
		}
	})

	// These ride with the votes. Larger ones would have every node dial every other.
	for _, unit := range []int{0, 3} {
		t.Run(fmt.Sprint("uneven blocks of ", unit), func(t *testing.T) { exchangeUnevenBlocks(t, g, unit) })
	}

	t.Run("a rank may leave as soon as it has its result", func(t *testing.T) {
		errs := make(chan error)
		for _, group := range g {
			go func() {
				data := int32s(ramp(0, 50_000, 1))
				err := group.AllReduce(Context(t), data, data, client.Sum)
				group.Close()
				errs <- err
			}()
		}
		for range g {
			Must(t, <-errs)
		}
	})
}

// exchangeUnevenBlocks gives rank r a block of r%3 units.
func exchangeUnevenBlocks(t *testing.T, g []*client.Group, unit int) {
	const root = 19
	var counts []int64
	var firsts []int
	total := 0
	for rank := range g {
		counts, firsts = append(counts, int64(rank%3*unit)), append(firsts, total)
		total += rank % 3 * unit
	}

	ctx := Context(t)
	var checks []func()
	for rank, group := range g {
		whole, block := ramp(0, total, 1), ramp(firsts[rank], int(counts[rank]), 1)
		expect := func(what string, want []byte, start func(out client.Tensor) *client.Future) {
			got := make([]byte, len(want))
			future := start(int32s(got))
			checks = append(checks, func() {
				Must(t, failure(future))
				if !bytes.Equal(got, want) {
					t.Errorf("rank %d has a wrong result of %s", rank, what)
				}
			})
		}
		var atRoot []byte
		if rank == root {
			atRoot = whole
		}

		expect("all-gather", whole, func(out client.Tensor) *client.Future {
			return group.IAllGather(ctx, out, int32s(block), counts)
		})
		expect("gather", atRoot, func(out client.Tensor) *client.Future {
			return group.IGather(ctx, out, int32s(block), root, counts)
		})
		expect("scatter", block, func(out client.Tensor) *client.Future {
			return group.IScatter(ctx, out, int32s(atRoot), root, counts)
		})
		expect("reduce-scatter", ramp(firsts[rank], int(counts[rank]), len(g)), func(out client.Tensor) *client.Future {
			return group.IReduceScatter(ctx, out, int32s(whole), client.Sum, counts)
		})
		expect("broadcast", whole, func(out client.Tensor) *client.Future {
			copy(out.Data, atRoot)
			return group.IBroadcast(ctx, out, root)
		})
	}
	for _, check := range checks {
		check()
	}
}
