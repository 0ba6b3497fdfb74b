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
	order := make([]*Tensor, len(tensors))
	for i := range tensors {
		order[i] = &tensors[i]
	}
	slices.SortStableFunc(order, func(a, b *Tensor) int { return cmp.Compare(b.width(), a.width()) })

	index := map[string]any{metadataKey: map[string]string{"format": "pt"}}
	for _, t := range order {
		if index[t.Name] != nil {
			return nil, 0, fmt.Errorf("a safetensors file cannot hold %q: its name is taken", t.Name)
		}
		name, shape, err := toFile(t.DType, t.Shape)
		if err != nil {
			return nil, 0, fmt.Errorf("a safetensors file cannot hold %q: %w", t.Name, err)
		}
		t.Offset = size
		size += t.Size
		index[t.Name] = indexEntry{name, shape, [2]int64{t.Offset, size}}
	}

	encoded, err := json.Marshal(index)
	if err != nil {
		return nil, 0, err
	}
	encoded = append(encoded, bytes.Repeat([]byte(" "), -len(encoded)&(lengthSize-1))...)
	if len(encoded) > maxHeader {
		return nil, 0, fmt.Errorf("a safetensors file cannot hold these %d tensors: their index takes %d bytes, and the format allows 100 MB", len(tensors), len(encoded))
	}
	header = append(binary.LittleEndian.AppendUint64(nil, uint64(len(encoded))), encoded...)
	for _, t := range order {
		t.Offset += int64(len(header))
	}
	return header, size + int64(len(header)), nil
}

func (t *Tensor) width() int64 {
	size, _ := dtype.Size(t.DType)
	return size
}
