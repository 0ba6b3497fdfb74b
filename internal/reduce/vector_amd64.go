package reduce

//go:generate go run ./gen

import "golang.org/x/sys/cpu"

// vectorSize is what the AVX2 loops write, or when they widen read, at a time.
const vectorSize = 32

// accelerators are those that this processor can run, each of which builds on those before it.
func accelerators() (usable []func(primitives)) {
	if cpu.X86.HasAVX2 && hasF16C() {
		usable = append(usable, useAVX2)
	}
	if cpu.X86.HasAVX512BW {
		usable = append(usable, func(p primitives) {
			p.combine["bfloat16"][Sum] = combineVectors(sumBfloat16AVX512, 2*vectorSize, p.combine["bfloat16"][Sum])
		})
	}
	return usable
}

// combineVectors lets a loop do the whole vectors, and what it replaces do the rest.
func combineVectors(loop combiner, vector int, rest combiner) combiner {
	return func(dst, a, b []byte) {
		n := len(dst) &^ (vector - 1)
		loop(dst[:n], a[:n], b[:n])
		rest(dst[n:], a[n:], b[n:])
	}
}

func useAVX2(p primitives) {
	for dtype, loops := range avx2Combiners {
		for op, loop := range loops {
			p.combine[dtype][op] = combineVectors(loop, vectorSize, p.combine[dtype][op])
		}
	}
	for dtype, loop := range map[string]converter{"float16": widenFloat16, "bfloat16": widenBfloat16} {
		rest := p.widen[dtype]
		p.widen[dtype] = func(dst, src []byte) {
			n := len(src) &^ (vectorSize - 1)
			loop(dst[:2*n], src[:n])
			rest(dst[2*n:], src[n:])
		}
	}
	for dtype, loop := range map[string]converter{"float16": narrowFloat16, "bfloat16": narrowBfloat16} {
		rest := p.narrow[dtype]
		p.narrow[dtype] = func(dst, src []byte) {
			n := len(dst) &^ (vectorSize - 1)
			loop(dst[:n], src[:2*n])
			rest(dst[n:], src[2*n:])
		}
	}
	p.divide["float32"] = divideVectors(divideFloat32, p.divide["float32"])
	p.divide["float64"] = divideVectors(divideFloat64, p.divide["float64"])
}

func divideVectors[T float](loop func([]byte, T), rest divider) divider {
	return func(values []byte, by int) {
		n := len(values) &^ (vectorSize - 1)
		loop(values[:n], T(by))
		rest(values[n:], by)
	}
}
