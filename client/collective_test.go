package client_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"p2pd/client"
	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

func int32s(data []byte) client.Tensor {
	return client.Tensor{DType: "int32", Data: data}
}

// ramp returns count elements, of which element i is (first+i) * factor.
func ramp(first, count, factor int) (data []byte) {
	for i := range count {
		data = binary.LittleEndian.AppendUint32(data, uint32((first+i)*factor))
	}
	return data
}

func TestEveryCollectiveInEveryKindOfMemory(t *testing.T) {
	groups, ctx := Start(t, 2, daemon.Config{Plaintext: true}).Group("job", 0, 1, 0), Context(t)
	factors := []int{1, 10, 100}
	for _, n := range []int{2, 50_000} {
		uneven, starts := []int64{int64(2 * n), 0, int64(n)}, []int{0, 2 * n, 2 * n}
		gathered := slices.Concat(ramp(0, n, 1), ramp(0, n, 10), ramp(0, n, 100))
		type tensor = client.Tensor
		for name, c := range map[string]struct {
			start func(g *client.Group, out, in tensor) *client.Future
			in    int
			want  func(rank int) []byte
		}{
			"all-reduce": {func(g *client.Group, out, in tensor) *client.Future { return g.IAllReduce(ctx, out, in, client.Sum) },
				n, func(int) []byte { return ramp(0, n, 111) }},
			"reduce": {func(g *client.Group, out, in tensor) *client.Future { return g.IReduce(ctx, out, in, client.Max, 1) },
				n, func(rank int) []byte { return ramp(0, n*(rank%2), 100) }},
			"reduce-scatter": {func(g *client.Group, out, in tensor) *client.Future {
				return g.IReduceScatter(ctx, out, in, client.Avg, nil)
			},
				3 * n, func(rank int) []byte { return ramp(rank*n, n, 37) }},
			"uneven reduce-scatter": {func(g *client.Group, out, in tensor) *client.Future {
				return g.IReduceScatter(ctx, out, in, client.Sum, uneven)
			}, 3 * n, func(rank int) []byte { return ramp(starts[rank], int(uneven[rank]), 111) }},
			"all-gather": {func(g *client.Group, out, in tensor) *client.Future { return g.IAllGather(ctx, out, in, nil) },
				n, func(int) []byte { return gathered }},
			"gather": {func(g *client.Group, out, in tensor) *client.Future { return g.IGather(ctx, out, in, 1, nil) },
				n, func(rank int) []byte { return gathered[:len(gathered)*(rank%2)] }},
			"scatter": {func(g *client.Group, out, in tensor) *client.Future { return g.IScatter(ctx, out, in, 2, uneven) },
				3 * n, func(rank int) []byte { return ramp(starts[rank], int(uneven[rank]), 100) }},
			"all-to-all": {func(g *client.Group, out, in tensor) *client.Future { return g.IAllToAll(ctx, out, in, nil, nil) },
				3 * n, func(rank int) []byte {
					return slices.Concat(ramp(rank*n, n, 1), ramp(rank*n, n, 10), ramp(rank*n, n, 100))
				}},
		} {
			for variant := range 6 {
				t.Run(fmt.Sprint(name, n, variant), func(t *testing.T) {
					var futures []*client.Future
					var outs [][]byte
					for rank, g := range groups {
						memory, size := make([]byte, 32*n), len(c.want(rank))
						if (variant+rank)%2 == 0 {
							memory = shared(t, memory)
						}
						// The output is apart from the input, at its start, or a little way into it.
						in, out := memory[:copy(memory, ramp(0, c.in, factors[rank]))], memory[[]int{16 * n, 0, 4}[variant/2]:][:size]
						futures, outs = append(futures, c.start(g, int32s(out), int32s(in))), append(outs, out)
					}
					for rank, f := range futures {
						if wait(t, f); !bytes.Equal(outs[rank], c.want(rank)) {
							t.Errorf("rank %d has a wrong result", rank)
						}
					}
				})
			}
		}
	}
}

func TestBroadcastAndReduceScatterInPlaceAndABarrier(t *testing.T) {
	_, a, b := pair(t)
	ctx, n := Context(t), 40_000
	x, y := int32s(ramp(0, 2*n, 1)), int32s(make([]byte, 8*n))
	first := a.IBroadcast(ctx, x, 0)
	Must(t, b.Broadcast(ctx, y, 0))
	wait(t, first)
	futures := []*client.Future{a.IReduceScatter(ctx, x, x, client.Sum, nil), a.IBarrier(ctx)}
	Must(t, b.ReduceScatter(ctx, y, y, client.Sum, nil))
	Must(t, b.Barrier(ctx))
	wait(t, futures[0])
	if wait(t, futures[1]); !bytes.Equal(x.Data[:4*n], ramp(0, n, 2)) || !bytes.Equal(y.Data, slices.Concat(ramp(n, n, 2), ramp(n, n, 1))) {
		t.Fatal("the blocks are not at the start")
	}
}

func TestBlockingCallsMeetStartedOnes(t *testing.T) {
	_, a, b := pair(t)
	if a.Name() != "job" || !slices.Equal(a.Nodes(), []string{"n0", "n1"}) {
		t.Fatalf("the group is %q on %v", a.Name(), a.Nodes())
	}
	ctx, x, y, unused := Context(t), int32s(ramp(1, 3, 1)), int32s(ramp(1, 3, 10)), client.Tensor{}
	out, theirs := make([]byte, 24), int32s(make([]byte, 8))
	// Arguments are evaluated in order, so rank 0 has started before rank 1 blocks.
	check := func(name string, started *client.Future, err error, want ...[]byte) {
		t.Helper()
		Must(t, err)
		<-started.Done()
		if wait(t, started); !bytes.HasPrefix(out, slices.Concat(want...)) {
			t.Errorf("%s gave %v", name, out)
		}
		clear(out)
	}
	check("reduce", a.IReduce(ctx, unused, x, client.Sum, 1), b.Reduce(ctx, int32s(out[:12]), y, client.Sum, 1), ramp(1, 3, 11))
	check("gather", a.IGather(ctx, unused, x, 1, nil), b.Gather(ctx, int32s(out), y, 1, nil), x.Data, y.Data)
	check("scatter", a.IScatter(ctx, theirs, x, 0, []int64{2, 1}), b.Scatter(ctx, int32s(out[:4]), unused, 0, []int64{2, 1}), x.Data[8:])
	check("all-to-all", a.IAllToAll(ctx, theirs, x, []int64{1, 2}, []int64{1, 1}),
		b.AllToAll(ctx, int32s(out[:16]), y, []int64{1, 2}, []int64{2, 2}), x.Data[4:], y.Data[4:])
}

func TestCollectiveErrorsNameTheirCauses(t *testing.T) {
	_, a, b := pair(t)
	ctx, x := Context(t), int32s(make([]byte, 12))
	floats := client.Tensor{DType: "float32", Data: x.Data}
	Fails(t, a.AllReduce(ctx, floats, floats, client.BAnd), client.ErrInvalid, "band makes no sense for float32")
	Fails(t, a.AllReduce(ctx, floats, x, client.Sum), client.ErrInvalid, `in is "int32", but out is "float32"`)
	Fails(t, a.AllReduce(ctx, client.Tensor{Data: x.Data}, client.Tensor{Data: x.Data}, client.Sum), client.ErrInvalid, "sum needs a DType")
	Fails(t, a.ReduceScatter(ctx, x, x, client.Sum, nil), client.ErrInvalid, "3 elements do not divide among 2 ranks")
	Fails(t, a.AllGather(ctx, x, x, nil), client.ErrInvalid, "out 3, where 3 and 6 are needed")
	Fails(t, a.AllGather(ctx, x, x, []int64{3}), client.ErrInvalid, "counts must be 2 numbers")
	Fails(t, a.Broadcast(ctx, x, 2), client.ErrInvalid, "root must be from 0 to 1")
	for range 7 {
		Fails(t, b.Barrier(ctx), client.ErrAborted, `rank 0 on node "n0" could not start it`)
	}
	for _, f := range []*client.Future{a.IBroadcast(ctx, x, 0), b.IBroadcast(ctx, x, 1)} {
		Fails(t, failure(f), client.ErrMismatch, `"n0" calls broadcast of 3 int32 with root 0`, `"n1" calls broadcast of 3 int32 with root 1`)
	}
	Fails(t, a.Barrier(briefly(t)), context.DeadlineExceeded, `barrier in group "job"`, `rank 1 on node "n1" has not called it`)
}

func TestACollectiveWhoseContextHasEndedKeepsTheRanksInStep(t *testing.T) {
	_, a, b := pair(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	Fails(t, a.Barrier(ended), context.Canceled)
	Fails(t, b.Barrier(Context(t)), client.ErrAborted, `rank 0 on node "n0" could not start it: cancelled`)
	next := a.IBarrier(Context(t))
	Must(t, b.Barrier(Context(t)))
	wait(t, next)
}

func TestACallThatOneRankRefusesFailsOnBothAndKeepsThemInStep(t *testing.T) {
	_, a, b := pair(t)
	ctx := Context(t)
	for _, value := range []int{1, 10, 100, 1000} {
		x, y := int32s(ramp(value, 1, 1)), int32s(ramp(value, 1, 1))
		first := a.IAllReduce(ctx, x, x, client.Sum)
		if value == 10 {
			Fails(t, b.AllReduce(ctx, client.Tensor{}, y, client.Sum), client.ErrInvalid, "do not repeat it on this rank alone")
			Fails(t, failure(first), client.ErrAborted, `rank 1 on node "n1" could not start it: in has 1 elements and out 0`)
			continue
		}
		Must(t, b.AllReduce(ctx, y, y, client.Sum))
		wait(t, first)
		if want := ramp(value, 1, 2); !bytes.Equal(x.Data, want) || !bytes.Equal(y.Data, want) {
			t.Errorf("the sums of %d are %v and %v", value, x.Data, y.Data)
		}
	}
}
