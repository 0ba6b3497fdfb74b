package client_test

import (
	"testing"
	"time"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// Beyond 16 nodes, each deals only with its neighbours in a tree. Node 1 is the parent of node 17, and node 9 is far from both.
func TestAGroupOfEighteenNodesOutlivesARestartAndHearsOfADeparture(t *testing.T) {
	t.Parallel()
	const nodes = 18
	// No chunk moves here, and the handshakes of more data links would be most of the work.
	cluster := Start(t, nodes, daemon.Config{RestartWait: time.Minute, Links: 1})
	placement := make([]int, nodes)
	for node := range placement {
		placement[node] = node
	}
	g := cluster.Group("job", placement...)

	ctx := Context(t)
	var barriers []*client.Future
	for _, rank := range g[1:] {
		barriers = append(barriers, rank.IBarrier(ctx))
	}
	if !cluster.Daemons[1].Drain(ctx) {
		t.Fatal("the drain did not finish")
	}
	cluster.Revive(1)
	Must(t, g[0].Barrier(ctx))
	for _, barrier := range barriers {
		Must(t, failure(barrier))
	}

	ctx = Context(t)
	delivered, neverReceived := g[9].Isend(ctx, 17, 0), g[9].Isend(ctx, 17, 1)
	Must(t, failure(g[17].Irecv(ctx, 9, 0)))
	Must(t, g[17].Close())
	Must(t, failure(delivered))
	Fails(t, failure(neverReceived), client.ErrPeerLost, `rank 17 on node "n17" has left`)
	for _, rank := range g[:17] {
		Fails(t, failure(rank.Irecv(ctx, 17, 0)), client.ErrPeerLost, "has left")
	}
}
