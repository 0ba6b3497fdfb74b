package client_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func int32Tensor(data []byte) client.Tensor { return client.Tensor{DType: "int32", Data: data} }

// smallRound has a rank post a burst of all-reduces in place. It returns whether any rank wanted to stop.
func smallRound(t *testing.T, g *client.Group, round uint32, stop bool) (bool, error) {
	const burst = 20
	ctx, ranks := Context(t), uint32(g.Size())
	var futures [burst]*client.Future
	var tensors [burst][]byte
	for i := range uint32(burst) {
		data := make([]byte, 8<<(i%13))
		binary.LittleEndian.PutUint32(data, round*burst+i)
		if stop {
			data[4] = 1
		}
		futures[i], tensors[i] = g.IAllReduce(ctx, int32Tensor(data), int32Tensor(data), client.Sum), data
	}
	for i := range uint32(burst) {
		err := failure(futures[i])
		if err != nil {
			return false, err
		}
		if binary.LittleEndian.Uint32(tensors[i]) != ranks*(round*burst+i) {
			return false, fmt.Errorf("rank %d got a wrong sum in round %d", g.Rank(), round)
		}
	}
	return tensors[0][4] > 0, nil
}

func TestSmallCollectivesOutliveDaemonsThatAreKilled(t *testing.T) {
	t.Parallel()
	cluster := Start(t, 2, daemon.Config{})
	kills := []func(){cluster.Spawn(0), cluster.Spawn(1)}
	var stop atomic.Bool
	var rounds atomic.Uint32
	ranks, failed := errgroup.WithContext(t.Context())
	for _, g := range cluster.Group("job", 0, 1, 1) {
		ranks.Go(func() (err error) {
			for round, over := uint32(0), false; !over && err == nil; round++ {
				over, err = smallRound(t, g, round, stop.Load())
				rounds.Store(round)
			}
			return err
		})
	}

	for i := 0; i < *restarts/2 && failed.Err() == nil; i++ {
		before := rounds.Load()
		Await(t, "the job to go on", func() bool { return rounds.Load() > before+1 || failed.Err() != nil })
		nodes := [][]int{{0}, {1}, {0, 1}}[i%3]
		for _, node := range nodes {
			kills[node]()
		}
		for _, node := range nodes {
			kills[node] = cluster.Spawn(node)
		}
	}
	stop.Store(true)
	Must(t, ranks.Wait())
}

func TestARankThatClosesLeavesNoneWithoutTheLastResult(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{}), Context(t)
	kill := cluster.Spawn(1)
	g := cluster.Group("job", 0, 1)
	own, other := []byte{1, 0, 0, 0}, []byte{2, 0, 0, 0}
	late := g[1].IAllReduce(ctx, int32Tensor(other), int32Tensor(other), client.Sum)
	// The message follows node 1's vote, so node 0 can finish without it.
	g[1].Isend(ctx, 0, 0)
	Must(t, failure(g[0].Irecv(ctx, 1, 0)))
	kill()

	var leaving errgroup.Group
	leaving.Go(func() error {
		defer g[0].Close()
		return g[0].AllReduce(ctx, int32Tensor(own), int32Tensor(own), client.Sum)
	})
	cluster.Spawn(1)
	Must(t, leaving.Wait())
	Must(t, failure(late))
	if own[0] != 3 || other[0] != 3 {
		t.Fatalf("the sums are %d and %d", own[0], other[0])
	}
}

func TestALargeCollectiveThatWaitsForARankOutlivesADaemonThatIsKilled(t *testing.T) {
	t.Parallel()
	cluster, ctx := Start(t, 2, daemon.Config{}), Context(t)
	kill := cluster.Spawn(1)
	g := cluster.Group("job", 0, 1)
	own, other := bytes.Repeat([]byte{1}, 4<<20), bytes.Repeat([]byte{2}, 4<<20)
	early := g[1].IAllReduce(ctx, int32Tensor(other), int32Tensor(other), client.Sum)
	kill()
	cluster.Spawn(1)
	// A message shows that node 0 knows of the new daemon, and so has forgotten the last one's vote.
	g[1].Isend(ctx, 0, 0)
	Must(t, failure(g[0].Irecv(ctx, 1, 0)))

	Must(t, g[0].AllReduce(ctx, int32Tensor(own), int32Tensor(own), client.Sum))
	Must(t, failure(early))
	if !bytes.Equal(own, other) || bytes.Count(own, []byte{3}) != len(own) {
		t.Fatal("the sum is wrong")
	}
}

// awaitChange returns once a daemon has written a word of shared memory.
func awaitChange(word []byte, from uint32, future *client.Future) {
	for atomic.LoadUint32((*uint32)(unsafe.Pointer(&word[0]))) == from {
		select {
		case <-future.Done():
			return
		case <-time.After(20 * time.Microsecond):
		}
	}
}

func TestAReductionInPlaceOnOneNodeIsExactAfterAKillInItsMiddle(t *testing.T) {
	t.Parallel()
	const size = 48 << 20
	cluster, ctx := Start(t, 1, daemon.Config{}), Context(t)
	kill := cluster.Spawn(0)
	g := cluster.Group("job", 0, 0, 0)
	// Rank 0's output is staged, and the daemon writes those of the others.
	tensors := [][]byte{make([]byte, size)}
	for range 2 {
		memory, err := client.Alloc(size)
		Must(t, err)
		defer memory.Close()
		tensors = append(tensors, memory.Bytes())
	}

	random := rand.New(rand.NewPCG(1, 1))
	ones := bytes.Repeat([]byte{1}, size)
	for range *restarts / 4 {
		var futures []*client.Future
		for rank, data := range tensors {
			copy(data, ones)
			futures = append(futures, g[rank].IAllReduce(ctx, int32Tensor(data), int32Tensor(data), client.Sum))
		}
		awaitChange(tensors[1][4*random.IntN(size/16):], 0x01010101, futures[1])
		kill()
		kill = cluster.Spawn(0)
		for rank, future := range futures {
			Must(t, failure(future))
			if bytes.Count(tensors[rank], []byte{3}) != size {
				t.Fatalf("rank %d has a wrong sum", rank)
			}
		}
	}
}
