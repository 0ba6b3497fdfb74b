// Package schedule says, as pure data, what one node does in a collective.
//
// A [Plan] is a series of levels, and a level is a few [Step]s. Each step combines its inputs, which are ranges of local
// ranks' tensors or chunks from other nodes, and passes the result on to its outputs. Three rules hold for every plan:
//
//   - What a node sends at one level, its peer receives at the next, in the same order.
//   - A step fits in [MinMemory], beside the results that its node must send from the level before and from its own level so far.
//   - It depends only on values that all ranks have agreed on, and not on how much memory any has.
//
// So nodes that begin their steps in order, as memory allows, cannot deadlock: the node that is furthest behind holds
// no more than those results. And the bits of a result depend on the placement and the sites alone.
package schedule

import (
	"fmt"

	"p2pd/internal/proto"
)

// Kind is a collective, numbered as in the socket protocol.
type Kind uint8

// The collectives.
const (
	Barrier Kind = iota + 1
	AllReduce
	Reduce
	ReduceScatter
	Broadcast
	AllGather
	Gather
	Scatter
	AllToAll
)

var kindNames = [...]string{"", "barrier", "all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter", "all_to_all"}

// Valid reports whether k is a collective.
func (k Kind) Valid() bool { return k >= Barrier && k <= AllToAll }

func (k Kind) String() string {
	if k.Valid() {
		return kindNames[k]
	}
	return fmt.Sprint("collective ", uint8(k))
}

// Reduces reports whether k combines the ranks' inputs.
func (k Kind) Reduces() bool { return k == AllReduce || k == Reduce || k == ReduceScatter }

// Spreads reports whether k gives all ranks the same result.
func (k Kind) Spreads() bool { return k == AllReduce || k == Broadcast || k == AllGather }

// Rooted reports whether k has a root.
func (k Kind) Rooted() bool { return k == Reduce || k == Broadcast || k == Gather || k == Scatter }

// Blocked reports whether k has a block for each rank.
func (k Kind) Blocked() bool {
	return k == ReduceScatter || k == AllGather || k == Gather || k == Scatter
}

// Placement is which ranks share a node. Nodes are numbered in the order of their first ranks.
type Placement struct {
	Names  []string // by node
	Ranks  [][]int  // by node
	NodeOf []int    // by rank
}

// Place takes each rank's node.
func Place(names []string) *Placement {
	p, numbers := &Placement{}, map[string]int{}
	for rank, name := range names {
		node, seen := numbers[name]
		if !seen {
			node, numbers[name] = len(p.Names), len(p.Names)
			p.Names, p.Ranks = append(p.Names, name), append(p.Ranks, nil)
		}
		p.Ranks[node], p.NodeOf = append(p.Ranks[node], rank), append(p.NodeOf, node)
	}
	return p
}

// Spec is one collective. Sizes and offsets are in bytes.
type Spec struct {
	Kind Kind
	Root int
	// Size is that of the tensor, or of each rank's block if they are equal. If not, Blocks has them.
	Size   int64
	Blocks []int64
	// Sends and Receives give an all-to-all's sizes for a rank of the planning node, by the other rank.
	Sends, Receives map[int][]int64
	// Widening is how many times larger a partial result is than the elements that it combines. 0 means 1.
	Widening int
	// Sites has a label for each node, which the nodes of one site share. Nil means that all do.
	Sites []int
	// Distant says that some nodes have a long round trip between them. It changes no result.
	Distant bool
	// Width is how many pieces a direct exchange or a plan for sites cuts a block into at least, or 0 for MaxWidth. It changes no result.
	Width int
	// Final is the bytes of a reduction's whole tensor that an earlier attempt has left final on some rank. It changes no result.
	Final proto.Ranges
}

func (s Spec) block(rank int) int64 {
	if s.Blocks != nil {
		return s.Blocks[rank]
	}
	return s.Size
}

// Whole returns the size of the tensor, or of all ranks' blocks end to end.
func (s Spec) Whole(ranks int) int64 {
	if s.Kind.Blocked() {
		return s.Offset(ranks)
	}
	return s.Size
}

// Offset returns where a rank's block starts among all.
func (s Spec) Offset(rank int) int64 {
	if s.Blocks != nil {
		return sum(s.Blocks[:rank])
	}
	return s.Size * int64(rank)
}

// Buffers returns the sizes of a rank's input and output.
func (s Spec) Buffers(rank, ranks int) (in, out int64) {
	own, all := s.block(rank), s.Whole(ranks)
	ifRoot := func(size int64) int64 {
		if rank == s.Root {
			return size
		}
		return 0
	}
	switch s.Kind {
	case AllReduce:
		return own, own
	case Reduce:
		return own, ifRoot(own)
	case ReduceScatter:
		return all, own
	case Broadcast:
		return ifRoot(own), own - ifRoot(own)
	case AllGather:
		return own, all
	case Gather:
		return own, ifRoot(all)
	case Scatter:
		return ifRoot(all), own
	case AllToAll:
		return sum(s.Sends[rank]), sum(s.Receives[rank])
	}
	return 0, 0
}

func sum(sizes []int64) (total int64) {
	for _, size := range sizes {
		total += size
	}
	return total
}

// End is an input or an output of a step: a range of a local rank's tensor, or the next chunk to or from a node.
type End struct {
	Local  bool
	Index  int // the rank if it is local, and otherwise the node
	Offset int64
	// Partial says that a chunk that arrives combines several ranks, and is not yet rounded.
	Partial bool
}

// Step folds In from left to right, and gives the result to all of Out.
type Step struct {
	Size    int64 // before any widening
	In, Out []End
	Partial bool // of the result
	// Merges says that the piece is final on some rank. In place of a fold, the result is the bitwise or of the inputs,
	// to which each rank here gives what is final in its tensor, and zeros elsewhere.
	Merges bool
}

// Computes reports whether the result is anything but the one input.
func (s Step) Computes() bool { return s.Merges || len(s.In) > 1 || s.In[0].Partial != s.Partial }

// Plan is one node's part of a collective.
type Plan struct {
	Levels int
	// Level appends the steps of a level, so that a long plan takes no memory.
	Level func(steps []Step, level int) []Step
	// Slot is the size of the largest chunk.
	Slot int64
	// LeastCrossing is 0 unless the plan is for distant sites. If it is, a node may limit its unfinished steps that send to
	// another site, at a slot each, to this or more.
	LeastCrossing int64
}
