// Package reduce combines tensors element by element, to the same bits on every processor.
//
// Floats behave as in PyTorch: a NaN in any operand gives NaN, also for the minimum and the maximum. Every NaN that
// an operation produces is the positive quiet one with no payload, since processors differ in which they would pass on.
package reduce

import (
	"fmt"
	"sync"
)

// Op is a reduction, numbered as in the socket protocol.
type Op uint8

// The reductions.
const (
	Sum Op = iota + 1
	Avg
	Prod
	Min
	Max
	And
	Or
	Xor
)

var opNames = map[Op]string{Sum: "sum", Avg: "avg", Prod: "prod", Min: "min", Max: "max", And: "band", Or: "bor", Xor: "bxor"}

func (op Op) String() string {
	if name, known := opNames[op]; known {
		return name
	}
	return fmt.Sprint("reduction ", uint8(op))
}

type (
	combiner  func(dst, a, b []byte)
	converter func(dst, src []byte)
	divider   func(values []byte, by int)
)

// Kernel is one reduction on one dtype.
type Kernel struct {
	// Widening is how many times larger a partial result is than the elements that it combines.
	Widening int

	combine       combiner  // on partial results
	widen, narrow converter // nil if Widening is 1
	divide        divider   // nil unless it averages
	pair          combiner  // if set, the whole reduction of two tensors in one pass
}

// Operand is a rank's elements, or if Partial is set, the combination of several ranks' that is not yet rounded.
type Operand struct {
	Data    []byte
	Partial bool
}

// For returns the kernel, or why the pair makes no sense.
func For(dtype string, op Op) (*Kernel, error) {
	ops, known := kernels()[dtype]
	if !known {
		return nil, fmt.Errorf("tensors of %s cannot be reduced", dtype)
	}
	if ops[op] == nil {
		return nil, fmt.Errorf("%v makes no sense for %s", op, dtype)
	}
	return ops[op], nil
}

var kernels = sync.OnceValue(func() map[string]map[Op]*Kernel { return catalogue(accelerators()) })

// blockSize keeps a running result and one operand in the first-level cache.
const blockSize = 8 << 10

var blocks = sync.Pool{New: func() any { return new([2][blockSize]byte) }}

// Fold combines the operands from left to right into result, which may be the very memory of one of them.
// Unless the result is partial it is rounded, and an average is divided by ranks.
func (k *Kernel) Fold(result Operand, operands []Operand, ranks int) {
	if k.pair != nil && len(operands) == 2 && !result.Partial && !operands[0].Partial && !operands[1].Partial {
		k.pair(result.Data, operands[0].Data, operands[1].Data)
		return
	}
	scratch, _ := blocks.Get().(*[2][blockSize]byte)
	defer blocks.Put(scratch)
	size := len(result.Data)
	if !result.Partial {
		size *= k.Widening
	}
	for at := 0; at < size; at += blockSize {
		n := min(blockSize, size-at)
		running := scratch[0][:n]
		left := k.load(operands[0], at, running)
		for _, o := range operands[1:] {
			k.combine(running, left, k.load(o, at, scratch[1][:n]))
			left = running
		}
		if len(operands) == 1 {
			copy(running, left)
		}
		k.store(result, at, running, ranks)
	}
}

// load returns a block of an operand in the width of partial results, which is also the unit of at.
func (k *Kernel) load(o Operand, at int, scratch []byte) []byte {
	if o.Partial || k.widen == nil {
		return o.Data[at:][:len(scratch)]
	}
	k.widen(scratch, o.Data[at/k.Widening:][:len(scratch)/k.Widening])
	return scratch
}

func (k *Kernel) store(result Operand, at int, block []byte, ranks int) {
	if k.divide != nil && !result.Partial {
		k.divide(block, ranks)
	}
	if result.Partial || k.narrow == nil {
		copy(result.Data[at:], block)
	} else {
		k.narrow(result.Data[at/k.Widening:][:len(block)/k.Widening], block)
	}
}
