package client_test

import (
	"fmt"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// benchmarkSizes runs a step at the sizes around which a payload's way changes. Each rank has an ordinary tensor.
func benchmarkSizes(b *testing.B, step func(g []*client.Group, tensors [2]client.Tensor) [2]*client.Future) {
	for _, plain := range []bool{true, false} {
		g := Start(b, 2, daemon.Config{Plaintext: plain}).Group("job", 0, 1)
		for size := 64 << 10; size <= 8<<20; size *= 2 {
			b.Run(fmt.Sprintf("plain=%v/%dKiB", plain, size>>10), func(b *testing.B) {
				var tensors [2]client.Tensor
				for rank := range tensors {
					tensors[rank] = client.Tensor{DType: "int32", Shape: []int64{int64(size / 4)}, Data: Noise(size, byte(rank))}
				}
				b.SetBytes(int64(size))
				for b.Loop() {
					for _, future := range step(g, tensors) {
						Must(b, failure(future))
					}
				}
			})
		}
	}
}

func BenchmarkSend(b *testing.B) {
	benchmarkSizes(b, func(g []*client.Group, t [2]client.Tensor) [2]*client.Future {
		return [2]*client.Future{g[1].Irecv(b.Context(), 0, 0, t[1]), g[0].Isend(b.Context(), 1, 0, t[0])}
	})
}

func BenchmarkAllReduce(b *testing.B) {
	benchmarkSizes(b, func(g []*client.Group, t [2]client.Tensor) [2]*client.Future {
		return [2]*client.Future{g[0].IAllReduce(b.Context(), t[0], t[0], client.Sum), g[1].IAllReduce(b.Context(), t[1], t[1], client.Sum)}
	})
}
