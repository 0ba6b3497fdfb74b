package client

import (
	"reflect"
	"testing"

	"p2pd/internal/folder"
	"p2pd/internal/safetensors"
)

func TestAPartNamesItsWholeTensorsAndThoseThatItCuts(t *testing.T) {
	f := &folder.File{Header: 100, Tensors: []safetensors.Tensor{
		{Name: "a", DType: "float32", Shape: []int64{10}, Offset: 100, Size: 40},
		{Name: "b", DType: "int8", Shape: []int64{2, 5}, Offset: 140, Size: 10},
		{Name: "c", DType: "float16", Shape: []int64{25}, Offset: 150, Size: 50},
	}}
	b := entry{"b", "", "int8", []int64{2, 5}, 10}
	for name, c := range map[string]struct {
		part part
		want []entry
	}{
		"the header alone": {part{{Size: 100}}, []entry{plainEntry("__metadata__", 100)}},
		"one tensor":       {part{{Offset: 140, Size: 10}}, []entry{b}},
		"with gaps": {
			part{{Offset: 90, Size: 13}, {Offset: 135, Size: 22}},
			[]entry{plainEntry("__metadata__", 10), plainEntry("a", 8), b, plainEntry("c", 7)},
		},
	} {
		got := describePart(f, c.part).Entries
		if !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
