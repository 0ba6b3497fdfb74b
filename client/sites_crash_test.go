package client_test

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

const roughSize = 8 << 20

// roughFloats returns numbers whose sum depends on the order of the additions.
func roughFloats(seed uint64) []byte {
	random := rand.New(rand.NewPCG(seed, 0))
	var tile []byte
	for range 1024 {
		tile = binary.LittleEndian.AppendUint32(tile, math.Float32bits(float32(random.NormFloat64())))
	}
	return bytes.Repeat(tile, roughSize/len(tile))
}

func TestAReductionAcrossSitesKeepsItsBitsWhenAKilledDaemonComesBackInAnother(t *testing.T) {
	t.Parallel()
	cluster := Start(t, 0, daemon.Config{})
	for _, name := range []string{"east", "west", "east", "west"} {
		cluster.Add(func(c *daemon.Config) { c.Site = name })
	}
	kill := cluster.Spawn(1)

	memory, err := client.Alloc(roughSize)
	Must(t, err)
	defer memory.Close()

	// sum reduces in place. The daemon writes rank 0's result itself, so that meanwhile can act in the middle.
	sum := func(g []*client.Group, meanwhile func()) []byte {
		tensors := [][]byte{memory.Bytes(), roughFloats(1), roughFloats(2), roughFloats(3)}
		copy(tensors[0], roughFloats(0))
		first := binary.LittleEndian.Uint32(tensors[0])
		ctx := Context(t)
		var futures []*client.Future
		for rank, data := range tensors {
			tensor := client.Tensor{DType: "float32", Data: data}
			futures = append(futures, g[rank].IAllReduce(ctx, tensor, tensor, client.Sum))
		}
		awaitChange(tensors[0], first, futures[0])
		meanwhile()
		for _, future := range futures {
			Must(t, failure(future))
		}
		if slices.ContainsFunc(tensors, func(data []byte) bool { return !bytes.Equal(data, tensors[0]) }) {
			t.Fatal("the ranks have different sums")
		}
		return tensors[1]
	}

	g := cluster.Group("job", 0, 1, 2, 3)
	calm := sum(g, func() {})
	interrupted := sum(g, func() {
		kill()
		cluster.Configure(1, func(c *daemon.Config) { c.Site = "east" })
		cluster.Spawn(1)
	})
	if !bytes.Equal(interrupted, calm) || !bytes.Equal(sum(g, func() {}), calm) {
		t.Error("the restart changed the bits")
	}
	if bytes.Equal(sum(cluster.Group("next", 0, 1, 2, 3), func() {}), calm) {
		t.Error("a new group does not follow the new name")
	}
}
