package collective

// Small payloads ride with the votes. A run is carried only if every node's are, so all reach the same choice.
// That decides the order of a reduction, so it depends on the calls and the placement alone.

import (
	"crypto/subtle"
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
)

// maxCarried bounds what a node of a flat group sends with its votes, to all others together.
const maxCarried = 256 << 10

// unpack gives the ranks here their results, and ends the run.
func (r *run) unpack(verdict vote) {
	r.noteStart()
	var err error
	if r.group.tree {
		err = r.unpackWhole(verdict.payload)
	} else {
		err = r.unpackFromEach()
	}
	if err != nil {
		r.fail(failure{code: proto.Aborted, reason: err.Error()})
		return
	}
	r.carried = true
	r.succeed()
}

// packForEach makes the votes of a flat group, in which each node gets just what it needs.
func (r *run) packForEach() {
	g := r.group
	payloads := r.payloadsByNode()
	r.ours.carried = payloads != nil
	if !r.ours.carried {
		r.ours.width = g.width()
	}
	if !r.ours.carried || r.anotherMayNotCarry() {
		r.ours.distant, r.ours.near = g.hasDistantNeighbor(), r.ownNearPairs()
	}
	for edge, node := range g.neighbors {
		r.said[edge] = r.ours
		r.said[edge].counts = r.countsFor(node)
		if payloads != nil {
			r.said[edge].payload = payloads[node]
		}
	}
	if payloads != nil {
		r.ours.payload = payloads[g.node]
	}
}

// anotherMayNotCarry reports whether a run that follows round trips could be too large for some other node, such as its root.
// The plan would then need every node's measurements.
func (r *run) anotherMayNotCarry() bool {
	g := r.group
	return r.followsRoundTrips() && r.spec().Whole(len(g.NodeOf))*int64(len(g.neighbors)) > maxCarried
}

// payloadsByNode returns nil if they are too large.
func (r *run) payloadsByNode() [][]byte {
	g := r.group
	for _, c := range r.calls {
		if !c.inline {
			return nil
		}
	}
	steps := schedule.Carried(r.spec(), g.Placement, g.node).Level(nil, 0)
	var total int64
	for _, step := range steps {
		for _, out := range step.Out {
			if out.Index != g.node {
				total += r.width(step.Size, step.Partial)
			}
		}
	}
	if total > maxCarried {
		return nil
	}

	payloads := make([][]byte, len(g.Names))
	for _, step := range steps {
		operands := make([]reduce.Operand, len(step.In))
		for i, in := range step.In {
			operands[i].Data = r.calls[in.Index].in.Memory[in.Offset:][:step.Size]
		}
		result := r.combine(step, operands)
		for _, out := range step.Out {
			payloads[out.Index] = joined(payloads[out.Index], result)
		}
	}
	return payloads
}

// joined copies only if there are two parts. Most payloads have one, which all nodes then share.
func joined(head, tail []byte) []byte {
	if head == nil {
		return tail[:len(tail):len(tail)]
	}
	return append(head, tail...)
}

func (r *run) unpackFromEach() error {
	g := r.group
	unread := make([][]byte, len(g.Names))
	unread[g.node] = r.ours.payload
	for edge, node := range g.neighbors {
		unread[node] = r.heard[edge].payload
	}

	for _, step := range schedule.Carried(r.spec(), g.Placement, g.node).Level(nil, 1) {
		operands := make([]reduce.Operand, len(step.In))
		for i, in := range step.In {
			size := r.width(step.Size, in.Partial)
			if int64(len(unread[in.Index])) < size {
				return fmt.Errorf("node %q sent too little", g.Names[in.Index])
			}
			operands[i] = reduce.Operand{Data: unread[in.Index][:size], Partial: in.Partial}
			unread[in.Index] = unread[in.Index][size:]
		}
		result := r.combine(step, operands)
		for _, out := range step.Out {
			copy(r.calls[out.Index].out.Memory[out.Offset:], result)
		}
	}
	return nil
}

func (r *run) combine(step schedule.Step, operands []reduce.Operand) []byte {
	if !step.Computes() {
		return operands[0].Data
	}
	result := reduce.Operand{Data: make([]byte, r.width(step.Size, step.Partial)), Partial: step.Partial}
	r.fold(result, operands)
	return result.Data
}

// gatherSubtree makes this node's vote that of its whole subtree. Its payload is the collective's whole tensor: the
// reduction so far, or else the blocks that are known so far, with zeros between them.
func (r *run) gatherSubtree() {
	g := r.group
	size := r.spec().Whole(len(g.NodeOf))
	r.ours.carried = r.kind() != schedule.AllToAll && size <= proto.MaxInline
	if !r.ours.carried {
		r.ours.distant, r.ours.near = g.hasDistantNeighbor(), r.ownNearPairs()
	}

	children := r.heard[g.above:]
	for _, child := range children {
		r.ours.balance += child.balance
		r.ours.distant = r.ours.distant || child.distant
		r.ours.near = append(r.ours.near, child.near...)
		r.ours.final = r.ours.final.AddAll(child.final, 0)
		// Only a node that breaks the protocol can differ. The collective then fails in its plan.
		r.ours.carried = r.ours.carried && int64(len(child.payload)) == r.width(size, r.kind().Reduces())
	}
	switch {
	case !r.ours.carried || size == 0:
	case r.kind().Reduces():
		r.ours.payload = r.reduceSubtree(size, children)
	default:
		r.ours.payload = r.overlaySubtree(size, children)
	}
	if !g.isRoot() {
		r.said[0] = r.ours
	}
}

func (r *run) reduceSubtree(size int64, children []vote) []byte {
	var operands []reduce.Operand
	for _, rank := range r.group.local() {
		operands = append(operands, reduce.Operand{Data: r.calls[rank].in.Memory})
	}
	for _, child := range children {
		operands = append(operands, reduce.Operand{Data: child.payload, Partial: true})
	}
	partial := !r.group.isRoot()
	result := reduce.Operand{Data: make([]byte, r.width(size, partial)), Partial: partial}
	r.fold(result, operands)
	return result.Data
}

func (r *run) overlaySubtree(size int64, children []vote) []byte {
	whole := make([]byte, size)
	for rank, c := range r.calls {
		copy(r.partOf(whole, rank, c.inSize), c.in.Memory)
	}
	for _, child := range children {
		subtle.XORBytes(whole, whole, child.payload)
	}
	return whole
}

func (r *run) unpackWhole(whole []byte) error {
	g := r.group
	if int64(len(whole)) != r.spec().Whole(len(g.NodeOf)) {
		return fmt.Errorf("node %q sent a result of the wrong size", g.Names[g.neighbors[0]])
	}
	for rank, c := range r.calls {
		copy(c.out.Memory, r.partOf(whole, rank, c.outSize))
	}
	return nil
}

// partOf returns what a rank's input or output is of the whole tensor: all of it, none, or the rank's own block.
func (r *run) partOf(whole []byte, rank int, size int64) []byte {
	if size == 0 || size == int64(len(whole)) {
		return whole[:size]
	}
	return whole[r.spec().Offset(rank):][:size]
}
