//go:build !race

// These are large, and the race detector makes them five times as slow. It sees the same code in smaller tests.

package client_test

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"p2pd/client"
	"p2pd/internal/safetensors"
	. "p2pd/internal/testbed"
)

func TestABatchOfHalfAMillionTensorsArrives(t *testing.T) {
	t.Parallel()
	_, a, b := pair(t)
	sent, _ := numbered(500_000)
	sending := a.Isend(Context(t), 1, 0, sent...)
	got := wait(t, b.Irecv(Context(t), 0, 0)).Tensors
	wait(t, sending)
	if !slices.EqualFunc(got, sent, sameTensor) {
		t.Fatal("the batch arrived changed")
	}
}

func TestADescriptionOfAnyLengthCrosses(t *testing.T) {
	t.Parallel()
	_, a, b := pair(t)
	const longestShortName = 64<<10 - 42 // the rest of the description of one int32 takes the difference
	for _, length := range []int{longestShortName, longestShortName + 1, 50 << 20} {
		for _, elements := range []int64{0, 100_000} {
			sent := client.Tensor{Name: strings.Repeat("n", length), DType: "int32", Shape: []int64{elements}, Data: Noise(4*int(elements), 1)}
			sending := a.Isend(Context(t), 1, 0, sent)
			got := wait(t, b.Irecv(Context(t), 0, 0)).Tensors
			wait(t, sending)
			if len(got) != 1 || !sameTensor(got[0], sent) {
				t.Fatalf("%d elements with a name of %d bytes arrived changed", elements, length)
			}
		}
	}
}

func TestThousandsOfSmallCollectivesMayBeInFlight(t *testing.T) {
	_, a, b := pair(t)
	ctx, in := Context(t), int32s(ramp(0, 8192, 1))
	var futures []*client.Future
	var outs []client.Tensor
	for _, g := range []*client.Group{a, b} {
		for range 1700 {
			outs = append(outs, int32s(make([]byte, len(in.Data))))
			futures = append(futures, g.IAllReduce(ctx, outs[len(outs)-1], in, client.Sum))
		}
	}
	want := ramp(0, 8192, 2)
	for i, f := range futures {
		if wait(t, f); !bytes.Equal(outs[i].Data, want) {
			t.Fatalf("result %d is wrong", i)
		}
	}
}

func TestManyFilesAndMoreTensorsThanAFrameCanNameArriveBothWays(t *testing.T) {
	tensors := make([]safetensors.Tensor, 60_000)
	for i := range tensors {
		name := fmt.Sprintf("model.layers.%d.mlp.experts.%d.gate_proj.weight", i/128, i%128)
		tensors[i] = safetensors.Tensor{Name: name, DType: "float4_e2m1fn_x2", Shape: []int64{0, 2}}
	}
	tensors[7].Shape, tensors[7].Size = []int64{3, 2}, 6
	header, _, err := safetensors.Lay(tensors, "")
	Must(t, err)
	files := tree{"model.safetensors": string(header) + "packed"}
	for i := range 300 { // of sizes that end anywhere in a slice of the store's
		files[fmt.Sprintf("%d/%d", i%7, i)] = string(Noise(i%5*4099, byte(i)))
	}
	e, from, sent, fetched := twoEnds(t), files.write(t), t.TempDir(), t.TempDir()

	e.mustMove(from, sent)
	files.expect(t, sent)
	_, _, err = e.a.Store("").PublishPath(Context(t), "m", from)
	Must(t, err)
	_, _, err = e.b.Store("").FetchPath(Context(t), "m", fetched, client.FetchOptions{})
	Must(t, err)
	files.expect(t, fetched)

	got, err := e.b.Store("").Fetch(Context(t), "m", client.FetchOptions{Keys: []string{tensors[7].Name}})
	Must(t, err)
	want := client.Tensor{Name: tensors[7].Name, DType: "float4_e2m1fn_x2", Shape: []int64{3, 2}, Data: []byte("packed")}
	if !reflect.DeepEqual(got.Tensors, []client.Tensor{want}) {
		t.Fatalf("%+v", got.Tensors)
	}
}
