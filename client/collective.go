package client

import (
	"context"

	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
)

// Op is a reduction. Floats of 16 bits are summed and multiplied in 32, and rounded once.
type Op uint8

// The reductions. Complex tensors take Sum and Avg, and only integers and booleans take the bitwise ones.
const (
	Sum  = Op(reduce.Sum)
	Avg  = Op(reduce.Avg)
	Prod = Op(reduce.Prod)
	Min  = Op(reduce.Min)
	Max  = Op(reduce.Max)
	BAnd = Op(reduce.And)
	BOr  = Op(reduce.Or)
	BXor = Op(reduce.Xor)
)

func (op Op) String() string { return reduce.Op(op).String() }

// Barrier returns once every rank has called it.
//
// All ranks must start the same collectives in the same order. In each, out and in have one dtype and may overlap in any
// way, and their shapes do not matter. Counts are in elements, one for each rank, or nil for equal blocks.
// A call that fails on one rank before it starts, as with [ErrInvalid], still counts, and the others get [ErrAborted].
func (g *Group) Barrier(ctx context.Context) error { return g.IBarrier(ctx).err() }

// IBarrier starts a Barrier.
func (g *Group) IBarrier(ctx context.Context) *Future {
	return g.start(ctx, collective{kind: schedule.Barrier})
}

// AllReduce gives every rank's out the reduction of all ranks' in.
func (g *Group) AllReduce(ctx context.Context, out, in Tensor, op Op) error {
	return g.IAllReduce(ctx, out, in, op).err()
}

// IAllReduce starts an AllReduce.
func (g *Group) IAllReduce(ctx context.Context, out, in Tensor, op Op) *Future {
	return g.start(ctx, collective{kind: schedule.AllReduce, out: out, in: in, op: op})
}

// Reduce gives the root's out the reduction of all ranks' in. The others' out is not used.
func (g *Group) Reduce(ctx context.Context, out, in Tensor, op Op, root int) error {
	return g.IReduce(ctx, out, in, op, root).err()
}

// IReduce starts a Reduce.
func (g *Group) IReduce(ctx context.Context, out, in Tensor, op Op, root int) *Future {
	return g.start(ctx, collective{kind: schedule.Reduce, out: out, in: in, op: op, root: root})
}

// ReduceScatter reduces all ranks' in, and gives rank r's out block r of that. If out is in, the block lands at its start.
func (g *Group) ReduceScatter(ctx context.Context, out, in Tensor, op Op, counts []int64) error {
	return g.IReduceScatter(ctx, out, in, op, counts).err()
}

// IReduceScatter starts a ReduceScatter.
func (g *Group) IReduceScatter(ctx context.Context, out, in Tensor, op Op, counts []int64) *Future {
	return g.start(ctx, collective{kind: schedule.ReduceScatter, out: out, in: in, op: op, counts: counts})
}

// Broadcast gives every rank the root's tensor.
func (g *Group) Broadcast(ctx context.Context, tensor Tensor, root int) error {
	return g.IBroadcast(ctx, tensor, root).err()
}

// IBroadcast starts a Broadcast.
func (g *Group) IBroadcast(ctx context.Context, tensor Tensor, root int) *Future {
	return g.start(ctx, collective{kind: schedule.Broadcast, out: tensor, in: tensor, root: root})
}

// AllGather gives every rank's out all ranks' in, end to end.
func (g *Group) AllGather(ctx context.Context, out, in Tensor, counts []int64) error {
	return g.IAllGather(ctx, out, in, counts).err()
}

// IAllGather starts an AllGather.
func (g *Group) IAllGather(ctx context.Context, out, in Tensor, counts []int64) *Future {
	return g.start(ctx, collective{kind: schedule.AllGather, out: out, in: in, counts: counts})
}

// Gather gives the root's out all ranks' in, end to end. The others' out is not used.
func (g *Group) Gather(ctx context.Context, out, in Tensor, root int, counts []int64) error {
	return g.IGather(ctx, out, in, root, counts).err()
}

// IGather starts a Gather.
func (g *Group) IGather(ctx context.Context, out, in Tensor, root int, counts []int64) *Future {
	return g.start(ctx, collective{kind: schedule.Gather, out: out, in: in, root: root, counts: counts})
}

// Scatter gives rank r's out block r of the root's in. The others' in is not used.
func (g *Group) Scatter(ctx context.Context, out, in Tensor, root int, counts []int64) error {
	return g.IScatter(ctx, out, in, root, counts).err()
}

// IScatter starts a Scatter.
func (g *Group) IScatter(ctx context.Context, out, in Tensor, root int, counts []int64) *Future {
	return g.start(ctx, collective{kind: schedule.Scatter, out: out, in: in, root: root, counts: counts})
}

// AllToAll makes block j of rank i's in block i of rank j's out.
func (g *Group) AllToAll(ctx context.Context, out, in Tensor, sendCounts, recvCounts []int64) error {
	return g.IAllToAll(ctx, out, in, sendCounts, recvCounts).err()
}

// IAllToAll starts an AllToAll.
func (g *Group) IAllToAll(ctx context.Context, out, in Tensor, sendCounts, recvCounts []int64) *Future {
	return g.start(ctx, collective{kind: schedule.AllToAll, out: out, in: in, counts: sendCounts, recvCounts: recvCounts})
}
