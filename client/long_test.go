package client_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"p2pd/chunk"
	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// numbered returns a batch of 4-byte tensors, each of which holds its index, and all of their memory.
func numbered(count int) (tensors []client.Tensor, memory []byte) {
	memory = make([]byte, 4*count)
	shape := []int64{1}
	for i := range count {
		data := memory[4*i:][:4]
		binary.LittleEndian.PutUint32(data, uint32(i))
		tensors = append(tensors, client.Tensor{Name: fmt.Sprintf("model.experts.%d.weight", i), DType: "int32", Shape: shape, Data: data})
	}
	return tensors, memory
}

func sameTensor(a, b client.Tensor) bool {
	return a.Name == b.Name && a.DType == b.DType && slices.Equal(a.Shape, b.Shape) && bytes.Equal(a.Data, b.Data)
}

// Small chunks on several links make the tensors' bytes overtake the end of their description.
func TestALongDescriptionIsCheckedBeforeOutIsWritten(t *testing.T) {
	t.Parallel()
	g := Start(t, 2, daemon.Config{Links: 8, Chunks: chunk.Limits{Min: 4 << 10, Max: 16 << 10}}).Group("job", 0, 1)
	ctx := Context(t)
	sent, want := numbered(5000)
	sent = append(sent, client.Tensor{Name: "large", Data: Noise(1<<20, 1)})
	out, got := numbered(5000)
	large := make([]byte, 1<<20)
	out = append(out, client.Tensor{Name: "large", Data: large})
	slices.Reverse(out)

	for range 10 {
		clear(got)
		clear(large)
		sending := g[0].Isend(ctx, 1, 0, sent...)
		Fails(t, failure(g[1].Irecv(ctx, 0, 0, out[:len(out)-1]...)), client.ErrMismatch, `"model.experts.0.weight"`)
		Fails(t, failure(sending), client.ErrMismatch)
		if slices.Max(got) != 0 || slices.Max(large) != 0 {
			t.Fatal("a message that did not fit has changed out")
		}

		receiving := g[1].Irecv(ctx, 0, 0, out...)
		Must(t, g[0].Send(ctx, 1, 0, sent...))
		wait(t, receiving)
		if !bytes.Equal(got, want) || !bytes.Equal(large, sent[5000].Data) {
			t.Fatal("the batch arrived changed")
		}
	}
}

func BenchmarkBatch(b *testing.B) {
	g := Start(b, 2, daemon.Config{}).Group("job", 0, 1)
	for _, count := range []int{5000, 50_000, 500_000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			sent, _ := numbered(count)
			out, _ := numbered(count)
			for b.Loop() {
				receiving := g[1].Irecv(b.Context(), 0, 0, out...)
				Must(b, g[0].Send(b.Context(), 1, 0, sent...))
				Must(b, failure(receiving))
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*count), "ns/tensor")
		})
	}
}
