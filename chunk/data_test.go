package chunk

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/x448/float16"
)

// A maker returns size bytes, the same ones every time.
type maker func(size int) []byte

// elements makes data from the low bytes of what next returns for each element.
func elements(width int, next func(r *rand.Rand, i int) uint64) maker {
	return func(size int) []byte {
		r := rand.New(rand.NewPCG(1, 2))
		data := make([]byte, size+8)
		for i := 0; i*width < size; i++ {
			binary.LittleEndian.PutUint64(data[i*width:], next(r, i))
		}
		return data[:size]
	}
}

// oneIn makes elements that are zero but for one in n, at random.
func oneIn(n, width int, next func(*rand.Rand) uint64) maker {
	return elements(width, func(r *rand.Rand, _ int) uint64 {
		if r.IntN(n) != 0 {
			return 0
		}
		return next(r)
	})
}

func dense(width int, next func(*rand.Rand) uint64) maker { return oneIn(1, width, next) }

func weight(r *rand.Rand) float64       { return 0.02 * r.NormFloat64() }
func asFloat32(x float64) uint64        { return uint64(math.Float32bits(float32(x))) }
func asBfloat16(x float64) uint64       { return (asFloat32(x) + 0x7fff + asFloat32(x)>>16&1) >> 16 }
func half(r *rand.Rand) float16.Float16 { return float16.Fromfloat32(float32(weight(r))) }

var (
	noise           = dense(8, (*rand.Rand).Uint64)
	bfloat16Weights = dense(2, func(r *rand.Rand) uint64 { return asBfloat16(weight(r)) })
	float32Weights  = dense(4, func(r *rand.Rand) uint64 { return asFloat32(weight(r)) })

	// difference is the XOR of bfloat16 weights across a step that moves 3% of them by a few units in the last place.
	difference = oneIn(33, 2, func(r *rand.Rand) uint64 {
		before := asBfloat16(weight(r))
		return before ^ (before + 1 + r.Uint64N(3))
	})

	// causalMask has rows of float32 ones and then zeros.
	causalMask = elements(4, func(_ *rand.Rand, i int) uint64 {
		const side = 128
		if i%side > i/side%side {
			return 0
		}
		return asFloat32(1)
	})
)

func text(size int) []byte {
	var data []byte
	for i := 0; len(data) < size; i++ {
		data = fmt.Appendf(data, `"layer.%d.weight":{"dtype":"BF16","shape":[768,%d],"offset":%d},`, i, i%7*256, i*i)
	}
	return data[:size]
}

// A kind is a sort of data, with the ratio that a whole block of it must reach.
type kind struct {
	name  string
	width int
	ratio float64
	make  maker
}

func kindNamed(name string) kind {
	return kinds[slices.IndexFunc(kinds, func(k kind) bool { return k.name == name })]
}

var kinds = []kind{
	{"bfloat16", 2, 0.669, bfloat16Weights},
	{"float32", 4, 0.835, float32Weights},
	{"bfloat16 of many scales", 2, 0.78, dense(2, func(r *rand.Rand) uint64 { return asBfloat16(weight(r) * math.Exp(3*r.NormFloat64())) })},
	{"float16", 2, 0.85, dense(2, func(r *rand.Rand) uint64 { return uint64(half(r).Bits()) })},
	{"float64", 8, 0.875, dense(8, func(r *rand.Rand) uint64 { return math.Float64bits(weight(r)) })},
	{"float8", 1, 0.70, dense(1, func(r *rand.Rand) uint64 { return uint64(half(r).Bits() >> 8) })},
	{"int8", 1, 0.81, dense(1, func(r *rand.Rand) uint64 { return uint64(int64(1000 * weight(r))) })},
	{"float32 from bfloat16", 4, 0.335, dense(4, func(r *rand.Rand) uint64 { return asBfloat16(weight(r)) << 16 })},
	{"float32 from float16", 4, 0.44, dense(4, func(r *rand.Rand) uint64 { return asFloat32(float64(half(r).Float32())) })},
	{"labels in int32", 4, 0.215, dense(4, func(r *rand.Rand) uint64 { return r.Uint64N(100) })},
	{"tokens in int64", 8, 0.255, dense(8, func(r *rand.Rand) uint64 { return r.Uint64N(50257) })},
	{"difference", 2, 0.025, difference},
	{"difference at random", 2, 0.05, oneIn(33, 2, (*rand.Rand).Uint64)},
	{"dense difference", 4, 0.60, dense(4, func(r *rand.Rand) uint64 {
		before := weight(r)
		return asFloat32(before) ^ asFloat32(before+1e-3*weight(r))
	})},
	{"sparse float32", 4, 0.07, oneIn(20, 4, func(r *rand.Rand) uint64 { return asFloat32(weight(r)) })},
	{"half-pruned bfloat16", 2, 0.47, oneIn(2, 2, func(r *rand.Rand) uint64 { return asBfloat16(weight(r)) })},
	{"zeros", 1, 0.0001, func(size int) []byte { return make([]byte, size) }},
	{"ones", 4, 0.001, dense(4, func(*rand.Rand) uint64 { return asFloat32(1) })},
	{"mask", 4, 0.01, causalMask},
	{"text", 1, 0.2, text},
	{"random", 1, 1.0001, noise},
}
