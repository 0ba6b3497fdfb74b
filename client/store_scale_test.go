package client_test

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// experts are named as those of a mixture-of-experts model.
func experts(count int) []client.Tensor {
	tensors := make([]client.Tensor, count)
	for i := range tensors {
		name := fmt.Sprintf("model.layers.%d.mlp.experts.%d.gate_proj.weight", i/128, i%128)
		tensors[i] = client.Tensor{Name: name, DType: "uint8", Shape: []int64{1, 3}, Data: []byte{byte(i), byte(i >> 8), byte(i >> 16)}}
	}
	return tensors
}

// longNames take more than a frame holds, with few enough tensors for the race detector.
func longNames() []client.Tensor {
	tensors := experts(2_000)
	for i := range tensors {
		tensors[i].Name += strings.Repeat(".part", 450)
	}
	return tensors
}

func TestMoreNamesThanAFrameHoldsCrossAndLeaveNothingBehind(t *testing.T) {
	c := Start(t, 2, daemon.Config{})
	trainer, worker, tensors := c.Connect(0).Store(""), c.Connect(1).Store(""), longNames()
	fetches(t, worker, client.FetchOptions{}, publish(t, trainer, tensors), tensors)

	_, err := worker.Delete(Context(t), "m", 0)
	Must(t, err)
	for node := range 2 {
		c.AwaitStatus(node, "an empty store", func(s client.Status) bool { return s.Store.UsedBytes == 0 })
	}
}

func TestNamesThatAStoreHasNoRoomForAreRefused(t *testing.T) {
	c := Start(t, 1, daemon.Config{StoreLimit: 8 << 20})
	_, err := c.Connect(0).Store("").Publish(Context(t), "m", longNames()...)
	Fails(t, err, client.ErrLimit, "--store-limit")
	c.AwaitStatus(0, "an empty store", func(s client.Status) bool { return s.Store.UsedBytes == 0 })
}

func BenchmarkManyTensors(b *testing.B) {
	for _, count := range []int{5_000, 50_000, 500_000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			c := Start(b, 2, daemon.Config{})
			trainer, worker, tensors := c.Connect(0).Store(""), c.Connect(1).Store(""), experts(count)
			b.ReportAllocs()
			for b.Loop() {
				_, err := trainer.Publish(b.Context(), "m", tensors...)
				Must(b, err)
				got, err := worker.Fetch(b.Context(), "m", client.FetchOptions{})
				Must(b, err)
				if !reflect.DeepEqual(got.Tensors, tensors) {
					b.Fatal("the tensors differ")
				}
			}
		})
	}
}
