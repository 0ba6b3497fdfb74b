package collective

import (
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/reduce"
	"p2pd/internal/schedule"
)

// maxEager bounds what a node sends with its agreement, to all others together.
const maxEager = 256 << 10

// pack returns this node's payload for each node, or nil if they are too large to ride with the agreement.
// A run is eager only if every node's do, so all reach the same choice. It decides the order
// of a reduction, so it depends on the calls and the placement alone.
func (r *run) pack() [][]byte {
	g := r.group
	for _, c := range r.calls {
		if !c.inline {
			return nil
		}
	}
	steps := schedule.Eager(r.spec(), g.Placement, g.node).Level(nil, 0)
	var total int64
	for _, step := range steps {
		for _, out := range step.Out {
			if out.Index != g.node {
				total += r.width(step.Size, step.Partial)
			}
		}
	}
	if total > maxEager {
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
			payloads[out.Index] = append(payloads[out.Index], result...)
		}
	}
	return payloads
}

func (r *run) unpack() {
	g := r.group
	for _, step := range schedule.Eager(r.spec(), g.Placement, g.node).Level(nil, 1) {
		operands := make([]reduce.Operand, len(step.In))
		for i, in := range step.In {
			p, size := &r.peers[in.Index], r.width(step.Size, in.Partial)
			if int64(len(p.payload)) < size {
				r.fail(failure{proto.Aborted, fmt.Sprintf("node %q sent too little", g.Names[in.Index])})
				return
			}
			operands[i], p.payload = reduce.Operand{Data: p.payload[:size], Partial: in.Partial}, p.payload[size:]
		}
		result := r.combine(step, operands)
		for _, out := range step.Out {
			copy(r.calls[out.Index].out.Memory[out.Offset:], result)
		}
	}
	r.succeed()
}

func (r *run) combine(step schedule.Step, operands []reduce.Operand) []byte {
	if !step.Computes() {
		return operands[0].Data
	}
	result := reduce.Operand{Data: make([]byte, r.width(step.Size, step.Partial)), Partial: step.Partial}
	r.fold(result, operands)
	return result.Data
}

func (r *run) width(size int64, partial bool) int64 {
	if partial {
		return size * int64(r.kernel.Widening)
	}
	return size
}
