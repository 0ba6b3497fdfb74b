package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"

	"p2pd/internal/dtype"
)

// Lay sets each tensor's Offset in a new file, and returns that file's header and size. Wider types come first, so that all are aligned.
func Lay(tensors []Tensor) (header []byte, size int64, err error) {
	names := map[string]string{}
	for theirs, ours := range dtypes {
		names[ours] = theirs
	}
	order := make([]*Tensor, len(tensors))
	for i := range tensors {
		order[i] = &tensors[i]
	}
	width := func(t *Tensor) int64 { size, _ := dtype.Size(t.DType); return size }
	slices.SortStableFunc(order, func(a, b *Tensor) int { return cmp.Compare(width(b), width(a)) })
	index := map[string]any{metadataKey: map[string]string{"format": "pt"}}
	for _, t := range order {
		if names[t.DType] == "" {
			return nil, 0, fmt.Errorf("a safetensors file cannot hold %q: the format has no dtype %s", t.Name, t.DType)
		} else if index[t.Name] != nil {
			return nil, 0, fmt.Errorf("a safetensors file cannot hold %q: its name is taken", t.Name)
		}
		t.Offset, size = size, size+t.Size
		index[t.Name] = indexEntry{names[t.DType], append([]int64{}, t.Shape...), [2]int64{t.Offset, size}}
	}
	encoded, err := json.Marshal(index)
	encoded = append(encoded, bytes.Repeat([]byte(" "), -len(encoded)&(lengthSize-1))...)
	header = append(binary.LittleEndian.AppendUint64(nil, uint64(len(encoded))), encoded...)
	for _, t := range order {
		t.Offset += int64(len(header))
	}
	return header, size + int64(len(header)), err
}
