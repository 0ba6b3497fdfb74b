package safetensors

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// PyTorch counts 4-bit floats in pairs along the last dimension, and a file counts them singly.
const float4Pairs, float4 = "float4_e2m1fn_x2", "F4"

// torchNames maps the format's dtypes to PyTorch's. The packed ones that PyTorch lacks keep their names.
var torchNames = map[string]string{
	"BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16",
	"U32": "uint32", "I32": "int32", "U64": "uint64", "I64": "int64",
	"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
	"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
	"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
	float4: float4, "F6_E2M3": "F6_E2M3", "F6_E3M2": "F6_E3M2",
}

var formatNames = invert(torchNames)

func invert(names map[string]string) map[string]string {
	inverse := map[string]string{}
	for from, to := range names {
		inverse[to] = from
	}
	return inverse
}

// fromFile returns the dtype and the shape that a tensor of a file has in PyTorch.
func fromFile(dtype string, shape []int64) (string, []int64) {
	last := len(shape) - 1
	if dtype == float4 && last >= 0 && shape[last]%2 == 0 {
		shape = slices.Clone(shape)
		shape[last] /= 2
		return float4Pairs, shape
	}
	return cmp.Or(torchNames[dtype], dtype), shape
}

// toFile is the inverse of fromFile.
func toFile(dtype string, shape []int64) (string, []int64, error) {
	shape = append([]int64{}, shape...) // a scalar's is [] in JSON, not null
	switch {
	case dtype == float4Pairs && len(shape) == 0:
		return "", nil, errors.New("a pair of 4-bit floats needs a dimension to lie along")
	case dtype == float4Pairs:
		shape[len(shape)-1] *= 2
		return float4, shape, nil
	case formatNames[dtype] == "":
		return "", nil, fmt.Errorf("the format has no dtype %s", dtype)
	}
	return formatNames[dtype], shape, nil
}
