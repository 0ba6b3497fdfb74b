package reduce

//go:generate go run ./gen

import "golang.org/x/sys/cpu"

// vectorSize is what the loops of avx2_amd64.s write, or when they widen read, at a time.
const vectorSize = 32

// accelerate lets vector loops do the whole vectors, and the portable ones the rest.
func accelerate(p primitives) primitives {
	if !cpu.X86.HasAVX2 || !hasF16C() {
		return p
	}
	for dtype, loops := range avx2Combiners {
		for op, loop := range loops {
			rest := p.combine[dtype][op]
			p.combine[dtype][op] = func(dst, a, b []byte) {
				n := len(dst) &^ (vectorSize - 1)
				loop(dst[:n], a[:n], b[:n])
				rest(dst[n:], a[n:], b[n:])
			}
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
	return p
}

func divideVectors[T float](loop func([]byte, T), rest divider) divider {
	return func(values []byte, by int) {
		n := len(values) &^ (vectorSize - 1)
		loop(values[:n], T(by))
		rest(values[n:], by)
	}
}
