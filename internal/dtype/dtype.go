// Package dtype knows the element types by the names that PyTorch and NumPy share.
package dtype

import (
	"math"
	"slices"
	"strings"
)

var sizes = map[string]int64{
	"bool": 1, "uint8": 1, "int8": 1, "uint16": 2, "int16": 2, "uint32": 4, "int32": 4, "uint64": 8, "int64": 8,
	"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex32": 4, "complex64": 8, "complex128": 16,
	"float4_e2m1fn_x2": 1, // PyTorch's element is a pair of 4-bit values
}

// packedBits has the types that a safetensors file packs across bytes. No array library has them, so they go by the format's names.
var packedBits = map[string]int64{"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

// Size returns the bytes in one element, if that is known here.
func Size(name string) (size int64, known bool) {
	if strings.HasPrefix(name, "float8_") {
		return 1, true
	}
	size, known = sizes[name]
	return size, known
}

// Named reports whether a name is of a known type, or of one of the families whose sizes only their libraries know.
func Named(name string) bool {
	_, known := Size(name)
	return known || packedBits[name] > 0 || slices.ContainsFunc(families, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

var families = []string{"numpy:", "float128", "complex256", "float4_", "float6_", "int4", "uint4", "bits"}

// Fits reports whether a tensor of this type and shape can take size bytes. A type that is not known here fits any size.
func Fits(name string, shape []int64, size int64) bool {
	element, known := Size(name)
	bits := 8 * element
	if !known {
		bits, known = packedBits[name]
	}
	switch {
	case size < 0 || slices.ContainsFunc(shape, func(n int64) bool { return n < 0 }):
		return false
	case slices.Contains(shape, 0):
		return size == 0
	case !known:
		return true
	}
	for _, n := range shape {
		if bits > math.MaxInt64/n {
			return false
		}
		bits *= n
	}
	return bits%8 == 0 && bits/8 == size
}
