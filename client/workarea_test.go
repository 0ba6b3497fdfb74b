//go:build !race

// The race detector makes forty groups five times as slow.

package client_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// unevenFloats have sums that depend on the order of addition.
func unevenFloats(count, rank int) client.Tensor {
	data := make([]byte, 0, 4*count)
	for i := range count {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(float32(i%1009+1)/float32(3+4*rank)))
	}
	return client.Tensor{DType: "float32", Data: data}
}

// Each rank starts the groups in an order of its own, so a group has large work areas, small ones, or both on one node.
func TestFortyGroupsThatStartInDifferentOrdersAllGetTheSameBits(t *testing.T) {
	t.Parallel()
	const count, elements = 40, 1 << 20
	nodes := []int{0, 1, 0}
	cluster, ctx := Start(t, 2, daemon.Config{RestartWait: time.Minute}), Context(t)
	clients, groups := make([]*client.Daemon, len(nodes)), make([][count]*client.Group, len(nodes))
	var joining errgroup.Group
	for rank, node := range nodes {
		clients[rank] = cluster.Connect(node)
		for i := range count {
			joining.Go(func() (err error) {
				groups[rank][i], err = clients[rank].Group(ctx, fmt.Sprint("job", i), rank, len(nodes))
				return err
			})
		}
	}
	Must(t, joining.Wait())

	var futures []*client.Future
	var results [][]byte
	start := func(rank int) {
		in := unevenFloats(elements, rank)
		for turn := range count {
			out := client.Tensor{DType: in.DType, Data: make([]byte, len(in.Data))}
			g := groups[rank][[]int{turn, count - 1 - turn, turn * 7 % count}[rank]]
			futures, results = append(futures, g.IAllReduce(ctx, out, in, client.Sum)), append(results, out.Data)
		}
	}
	start(0)
	start(1)

	// A publish finds a work area too, and a new daemon maps them all.
	model := []client.Tensor{{Name: "weight", Data: Noise(5<<20, 1)}}
	_, err := clients[0].Store("").Publish(ctx, "model", model...)
	Must(t, err)
	fetched, err := clients[1].Store("").Fetch(ctx, "model", client.FetchOptions{})
	Must(t, err)
	if !bytes.Equal(fetched.Tensors[0].Data, model[0].Data) {
		t.Fatal("the fetch got wrong bytes")
	}
	cluster.Daemons[0].Drain(ctx)
	cluster.Revive(0)

	start(2)
	for i, future := range futures {
		Must(t, failure(future))
		if !bytes.Equal(results[i], results[0]) {
			t.Fatalf("result %d differs from the first", i)
		}
	}
	want := 1.0/3 + 1.0/7 + 1.0/11
	if got := math.Float32frombits(binary.LittleEndian.Uint32(results[0])); math.Abs(float64(got)-want) > 1e-6 {
		t.Fatalf("the sum is %v, not %v", got, want)
	}
}
