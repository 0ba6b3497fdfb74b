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
}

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
	return known || slices.ContainsFunc(families, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

var families = []string{"numpy:", "float128", "complex256", "float4_", "float6_", "int4", "uint4", "bits"}

// Fits reports whether a tensor of this type and shape can take size bytes. A type that is not known here fits any size.
func Fits(name string, shape []int64, size int64) bool {
	total, known := Size(name)
	switch {
	case size < 0 || slices.ContainsFunc(shape, func(n int64) bool { return n < 0 }):
		return false
	case slices.Contains(shape, 0):
		return size == 0
	case !known:
		return true
	}
	for _, n := range shape {
		if total > math.MaxInt64/n {
			return false
		}
		total *= n
	}
	return total == size
}
