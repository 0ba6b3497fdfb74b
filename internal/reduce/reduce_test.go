package reduce

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// awkward holds, as 16-bit words, the tops of zeros, infinities, NaNs, subnormals and extremes of every width.
var awkward = []uint16{0, 0, 0, 0x8000, 1, 0x7f80, 0xff80, 0x7c00, 0xfc00, 0x7ff0, 0xfff0, 0x7f81, 0x7c01, 0x7fff, 0xffff, 0x7f7f, 0x7bff, 0x3f80, 0x3b80}

func noise(random *rand.Rand, size int) []byte {
	data, plain := make([]byte, size+2), random.IntN(2) == 0
	for i := 1; i < size+1; i += 2 {
		word := uint16(random.Uint32())
		if !plain && random.IntN(4) > 0 {
			word = awkward[random.IntN(len(awkward))]
		}
		binary.LittleEndian.PutUint16(data[i:], word)
	}
	return data[1:][:size] // not aligned
}

func TestVectorKernelsGiveThePortableBits(t *testing.T) {
	for level := range len(accelerators()) + 1 {
		holdEqual(t, catalogue(accelerators()[:level]))
	}
}

func holdEqual(t *testing.T, accelerated map[string]map[Op]*Kernel) {
	for dtype, ops := range catalogue(nil) {
		for op, plain := range ops {
			fast, random := accelerated[dtype][op], rand.New(rand.NewPCG(uint64(op), 1))
			for range 40 {
				size := 16 * random.IntN(700)
				operand := func() Operand {
					if random.IntN(4) == 0 {
						return Operand{noise(random, size*plain.Widening), true}
					}
					return Operand{noise(random, size), false}
				}
				operands := []Operand{operand(), operand(), operand(), operand()}[:2+random.IntN(3)]
				inPlace := operands[random.IntN(len(operands))]
				want := Operand{make([]byte, len(inPlace.Data)), inPlace.Partial}
				plain.Fold(want, operands, 7)
				if fast.Fold(inPlace, operands, 7); !bytes.Equal(inPlace.Data, want.Data) {
					t.Fatalf("%v of %d operands of %s, %d bytes each, differs", op, len(operands), dtype, size)
				}
			}
		}
	}
}

// fold reduces one value from each rank, repeated so that both the vector loop and its tail are used.
func fold[T comparable](t *testing.T, dtype string, op Op, want T, values ...T) {
	t.Helper()
	repeated := func(v T) Operand {
		data, _ := binary.Append(nil, binary.LittleEndian, slices.Repeat([]T{v}, 37))
		return Operand{Data: data}
	}
	var operands []Operand
	for _, v := range values {
		operands = append(operands, repeated(v))
	}
	kernel, err := For(dtype, op)
	if err != nil {
		t.Fatal(err)
	}
	if kernel.Fold(operands[0], operands, len(values)); !bytes.Equal(operands[0].Data, repeated(want).Data) {
		t.Errorf("%v of %s %v gave % x, want %v", op, dtype, values, operands[0].Data[:8], want)
	}
}

func TestHalvesAreSummedInFloat32AndRoundedOnce(t *testing.T) {
	const one, two56, two58, two60 = 0x3f80, 0x4380, 0x4381, 0x4382
	fold[uint16](t, "bfloat16", Sum, two56, two56, one) // a tie goes to even
	fold[uint16](t, "bfloat16", Sum, two60, two58, one)
	fold[uint16](t, "bfloat16", Sum, two58, two56, one, one)
	const largest = 0x7bff
	fold[uint16](t, "float16", Sum, 0x7c00, largest, largest)
	fold[uint16](t, "float16", Sum, largest, largest, largest, largest|0x8000)
	fold[uint16](t, "float16", Avg, largest, largest, largest)
}

func TestNaNAndInfinityPropagate(t *testing.T) {
	inf, odd := float32(math.Inf(1)), math.Float32frombits(0xff800001)
	for _, op := range []Op{Sum, Avg, Prod, Min, Max} {
		fold(t, "float32", op, nan32, odd, 1)
		fold(t, "float32", op, nan32, 1, odd, 2)
		fold[uint16](t, "bfloat16", op, 0x7fc0, 0, 0xffff)
		fold[uint16](t, "float16", op, 0x7e00, 0xfc01, 0)
	}
	fold(t, "float32", Sum, nan32, inf, -inf)
	fold(t, "float32", Prod, nan32, inf, 0)
	fold(t, "float32", Max, inf, -inf, inf)
	fold(t, "float64", Min, math.Copysign(0, -1), 0, math.Copysign(0, -1))
}

func TestIntegersWrapButTheirAverageDoesNot(t *testing.T) {
	fold[int8](t, "int8", Sum, -56, 100, 100)
	fold[int8](t, "int8", Avg, -100, -100, -101)
	fold[uint32](t, "uint32", Avg, math.MaxUint32, math.MaxUint32, math.MaxUint32)
	fold[int16](t, "int16", Min, -1, 1, -1)
	fold[uint16](t, "uint16", Min, 1, 1, 0xffff)
	fold(t, "bool", Sum, true, true, true)
	fold(t, "bool", Xor, false, true, true)
}

func TestPairsThatMakeNoSenseAreRefused(t *testing.T) {
	for dtype, op := range map[string]Op{"float32": And, "complex64": Max, "complex128": Prod, "bool": Avg, "float8_e5m2": Sum, "int8": 0} {
		if _, err := For(dtype, op); err == nil {
			t.Errorf("%v of %s was accepted", op, dtype)
		}
	}
}

func BenchmarkSum(b *testing.B) {
	for _, size := range []int{512 << 10, 64 << 20} {
		operands := []Operand{{Data: bytes.Repeat([]byte{0x3c}, size)}, {Data: bytes.Repeat([]byte{0x3d}, size)}}
		for _, name := range []string{"copy", "float32", "bfloat16"} {
			kernel, _ := For(name, Sum)
			b.Run(fmt.Sprint(size, "/", name), func(b *testing.B) {
				b.SetBytes(int64(size))
				for b.Loop() {
					if kernel == nil {
						copy(operands[0].Data, operands[1].Data)
					} else {
						kernel.Fold(operands[0], operands, 2)
					}
				}
			})
		}
	}
}
