package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	"p2pd/internal/dtype"
)

// metadata is what p2pd writes under metadataKey.
type metadata struct {
	Format string `json:"format"`
	// Skeleton says how Python nests the tensors, and holds the values among them.
	Skeleton string `json:"p2pd.skeleton,omitempty"`
}

// Skeleton returns what [Lay] has put into a header of this size, or nothing if another program wrote the file.
func Skeleton(file io.ReaderAt, header int64) string {
	var index struct {
		Metadata metadata `json:"__metadata__"`
	}
	text := io.NewSectionReader(file, lengthSize, header-lengthSize)
	if json.NewDecoder(text).Decode(&index) != nil {
		return ""
	}
	return index.Metadata.Skeleton
}

// Lay sets each tensor's Offset in a new file, and returns that file's header and size. Wider types come first, so that all are aligned.
// A skeleton, unless it is empty, goes into the file's metadata.
func Lay(tensors []Tensor, skeleton string) (header []byte, size int64, err error) {
	order := make([]*Tensor, len(tensors))
	for i := range tensors {
		order[i] = &tensors[i]
	}
	slices.SortStableFunc(order, func(a, b *Tensor) int { return cmp.Compare(b.width(), a.width()) })

	index := map[string]any{metadataKey: metadata{Format: "pt", Skeleton: skeleton}}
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
