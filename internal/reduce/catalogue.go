package reduce

// primitives are the loops from which kernels are put together, by dtype. Vector code replaces some of them.
type primitives struct {
	combine       map[string]map[Op]combiner
	widen, narrow map[string]converter
	divide        map[string]divider
}

// wider is the type in which a dtype is averaged, and for floats also summed and multiplied.
var wider = map[string]struct {
	dtype string
	times int
}{
	"float16": {"float32", 2}, "bfloat16": {"float32", 2},
	"int8": {"int64", 8}, "int16": {"int64", 4}, "int32": {"int64", 2},
	"uint8": {"uint64", 8}, "uint16": {"uint64", 4}, "uint32": {"uint64", 2},
}

func catalogue(accelerators []func(primitives)) map[string]map[Op]*Kernel {
	p := portable()
	for _, accelerate := range accelerators {
		accelerate(p)
	}
	all := map[string]map[Op]*Kernel{}
	for dtype, combiners := range p.combine {
		ops := map[Op]*Kernel{}
		for op, combine := range combiners {
			ops[op] = &Kernel{Widening: 1, combine: combine, pair: combine}
		}
		ops[Avg] = &Kernel{Widening: 1, combine: combiners[Sum], divide: p.divide[dtype]}
		if w, widens := wider[dtype]; widens {
			widened := func(op Op) *Kernel {
				return &Kernel{Widening: w.times, combine: p.combine[w.dtype][op], widen: p.widen[dtype], narrow: p.narrow[dtype], pair: combiners[op]}
			}
			ops[Avg] = widened(Sum)
			ops[Avg].divide, ops[Avg].pair = p.divide[w.dtype], nil
			if w.dtype == "float32" {
				ops[Sum], ops[Prod] = widened(Sum), widened(Prod)
			}
		}
		all[dtype] = ops
	}
	for dtype, part := range map[string]string{"complex32": "float16", "complex64": "float32", "complex128": "float64"} {
		all[dtype] = map[Op]*Kernel{Sum: all[part][Sum], Avg: all[part][Avg]}
	}
	and, or := all["uint8"][And], all["uint8"][Or]
	all["bool"] = map[Op]*Kernel{Sum: or, Max: or, Or: or, Prod: and, Min: and, And: and, Xor: all["uint8"][Xor]}
	return all
}
