package client_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

var restarts = flag.Int("restarts", 8, "how many restarts the mixed job goes through")

// mixedRound has a rank post, in an order and with sizes that all ranks draw alike, a ring of messages and some all-reduces.
// It returns whether any rank wanted to stop.
func mixedRound(ctx context.Context, g *client.Group, round uint64, shared []byte, stop bool) (bool, error) {
	random, rank, size := rand.New(rand.NewPCG(round, 0)), g.Rank(), g.Size()
	sizes := []int{8, 8, 20 << 10, 300 << 10, 2 << 20}
	var checks []func() error
	expect := func(f *client.Future, got, want []byte) {
		checks = append(checks, func() error {
			if _, err := f.Wait(); err != nil || bytes.Equal(got, want) {
				return err
			}
			return fmt.Errorf("rank %d got wrong bytes in round %d", rank, round)
		})
	}
	var late []func()
	for i := range 6 {
		length, seed, tag, early := sizes[random.IntN(len(sizes))], byte(random.Uint32()), random.Int64N(2), random.IntN(2) == 0
		if i%2 == 0 {
			got, from := make([]byte, length), (rank+size-1)%size
			expect(g.Isend(ctx, (rank+1)%size, tag, client.Tensor{Data: Noise(length, seed+byte(rank))}), nil, nil)
			receive := func() { expect(g.Irecv(ctx, from, tag, client.Tensor{Data: got}), got, Noise(length, seed+byte(from))) }
			if early && late == nil {
				receive()
			} else {
				late = append(late, receive)
			}
			continue
		}
		data, want := make([]byte, length), make([]byte, length)
		if i == 1 {
			data = shared[:length]
		}
		for j := 0; j < length; j += 1 + length/64 {
			clear(data[j:min(length, j+1+length/64)])
			data[j], want[j] = seed+byte(rank), seed*byte(size)+byte(size*(size-1)/2)
		}
		expect(g.IAllReduce(ctx, client.Tensor{DType: "uint8", Data: data}, client.Tensor{DType: "uint8", Data: data}, client.Sum), data, want)
		if slow, delay := random.IntN(size), random.IntN(5); slow == rank {
			time.Sleep(time.Duration(delay) * time.Millisecond) // so that restarts find some waiting for it
		}
	}
	for _, receive := range late {
		receive()
	}
	for _, check := range checks {
		if err := check(); err != nil {
			return false, err
		}
	}
	votes := make([]byte, 4)
	if stop {
		votes[0] = 1
	}
	err := g.AllReduce(ctx, client.Tensor{DType: "int32", Data: votes}, client.Tensor{DType: "int32", Data: votes}, client.Sum)
	return binary.LittleEndian.Uint32(votes) > 0, err
}

func TestAMixedJobIsExactThroughRestartsOfOneNodeOrTwoAtOnce(t *testing.T) {
	t.Parallel()
	cluster := Start(t, 3, daemon.Config{RestartWait: time.Minute})
	var stop atomic.Bool
	var rounds atomic.Uint64
	ranks, failed := errgroup.WithContext(t.Context())
	for _, g := range cluster.Group("job", 0, 1, 1, 2) {
		memory, err := client.Alloc(2 << 20)
		Must(t, err)
		ranks.Go(func() (err error) {
			defer memory.Close()
			for round, over := uint64(0), false; !over && err == nil; round++ {
				over, err = mixedRound(Context(t), g, round, memory.Bytes(), stop.Load())
				rounds.Store(round)
			}
			return err
		})
	}
	random := rand.New(rand.NewPCG(7, 7))
	for i := 0; i < *restarts && failed.Err() == nil; i++ {
		nodes := random.Perm(3)[:1+i%2]
		var draining errgroup.Group
		for _, node := range nodes {
			delay := time.Duration(random.IntN(20)) * time.Millisecond
			draining.Go(func() error {
				if time.Sleep(delay); !cluster.Daemons[node].Drain(Context(t)) {
					return fmt.Errorf("node %d did not finish", node)
				}
				return nil
			})
		}
		if err := draining.Wait(); err != nil {
			t.Error(err)
		}
		for _, node := range nodes {
			cluster.Revive(node)
		}
		if before := rounds.Load(); i%4 != 2 { // otherwise the next comes in the middle of the return
			Await(t, "the job to go on", func() bool { return rounds.Load() > before+1 || failed.Err() != nil })
		}
	}
	stop.Store(true)
	Must(t, ranks.Wait())
}

func TestWhatIsGivenUpDuringARestartKeepsTheRanksInStep(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{RestartWait: time.Minute}), Context(t)
	g := cluster.Group("job", 0, 1)
	cluster.Daemons[0].Drain(ctx)
	Fails(t, g[0].Barrier(briefly(t)), context.DeadlineExceeded, `stopped on node "n0"`)
	Fails(t, g[0].Send(briefly(t), 1, 0, client.Tensor{Data: []byte("lost")}), context.DeadlineExceeded)
	Fails(t, g[1].Send(briefly(t), 0, 0, client.Tensor{Data: []byte("lost")}), context.DeadlineExceeded, "restarting")
	first := g[1].IBarrier(ctx)
	Fails(t, g[1].Barrier(briefly(t)), context.DeadlineExceeded, "restarting")
	cluster.Revive(0)
	Fails(t, failure(first), client.ErrAborted, "given up")
	Fails(t, g[0].Barrier(ctx), client.ErrAborted)
	for _, f := range []*client.Future{g[0].IBarrier(ctx), g[1].IBarrier(ctx)} {
		Must(t, failure(f))
	}
	for from := range 2 {
		g[from].Isend(ctx, 1-from, 0, client.Tensor{Data: []byte("kept")})
		if m, err := g[1-from].Recv(ctx, from, 0); err != nil || string(m.Tensors[0].Data) != "kept" {
			t.Fatal(m, err)
		}
	}
}

// The late call reaches the new daemon before the news of the timeout does, which must not make it time out too.
func TestARankThatCallsAfterATimeoutDuringARestartIsToldThatItWasGivenUp(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{RestartWait: time.Minute}), Context(t)
	g := cluster.Group("job", 0, 1)
	cluster.Daemons[0].Drain(ctx)
	Fails(t, g[1].Barrier(briefly(t)), context.DeadlineExceeded)

	late := g[0].IBarrier(ctx)
	cluster.Revive(0)
	Fails(t, failure(late), client.ErrAborted, `rank 1 on node "n1" timed out`)

	for _, f := range []*client.Future{g[0].IBarrier(ctx), g[1].IBarrier(ctx)} {
		Must(t, failure(f))
	}
}

func TestARankThatLeavesDuringARestartIsKnownToHaveLeft(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{RestartWait: time.Hour}), Context(t)
	here, there, before := cluster.Group("here", 0, 1), cluster.Group("there", 0, 1), cluster.Group("before", 0, 0, 1)
	Must(t, before[0].Close())
	Fails(t, failure(before[1].Irecv(ctx, 0, 0)), client.ErrPeerLost)
	cluster.Daemons[0].Drain(ctx)
	Must(t, here[0].Close())
	Must(t, there[1].Close())
	cluster.Revive(0)
	Fails(t, failure(here[1].Irecv(ctx, 0, 0)), client.ErrPeerLost, "has left")
	Fails(t, there[0].Barrier(ctx), client.ErrPeerLost, "has left")
	before[2].Isend(ctx, 1, 0)
	Must(t, failure(before[1].Irecv(ctx, 2, 0)))
}

func TestADaemonThatDoesNotComeBackIsNamedAtBothEnds(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{RestartWait: 200 * time.Millisecond}), Context(t)
	g := cluster.Group("job", 0, 1)
	there, here := g[1].IBarrier(ctx), g[0].Irecv(ctx, 1, 0)
	cluster.Daemons[0].Drain(ctx)
	Fails(t, failure(there), client.ErrPeerLost, `node "n0"`, "not back within 200ms")
	expectCulprit(t, failure(there), client.ErrPeerLost, 0, "n0")
	Fails(t, failure(here), client.ErrDaemon, `node "n0"`, "not back within 200ms")
}

func TestAGroupCanBeJoinedAgainBeforeItsDaemonIsBack(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 1, daemon.Config{RestartWait: time.Minute}), Context(t)
	d := cluster.Connect(0)
	g, err := d.Group(ctx, "job", 0, 1)
	Must(t, err)
	cluster.Daemons[0].Drain(ctx)
	Must(t, g.Close())
	var joining errgroup.Group
	joining.Go(func() error { _, err := d.Group(ctx, "job", 0, 1); return err })
	_, err = d.Status(briefly(t), "") // by its end the join has been posted
	Fails(t, err, nil, "stopped")
	cluster.Revive(0)
	Must(t, joining.Wait())
}

func TestAGroupThatIsFormingFormsAfterARestart(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{RestartWait: time.Minute}), Context(t)
	var joining errgroup.Group
	early := cluster.Connect(1)
	joining.Go(func() error { _, err := early.Group(ctx, "job", 0, 2); return err })
	cluster.AwaitStatus(1, "the claim", func(s client.Status) bool { return len(s.Groups) == 1 })
	cluster.Daemons[1].Drain(ctx)
	cluster.Revive(1)
	_, err := cluster.Connect(0).Group(ctx, "job", 1, 2)
	Must(t, errors.Join(err, joining.Wait()))
}
