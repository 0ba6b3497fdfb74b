package client

import (
	"io"
	"slices"
)

// Tensor is a dense array in row-major order. One without a name travels alone;
// any number with names travel as one batch, which Python sees as a dict.
type Tensor struct {
	Name string
	// DType is as PyTorch and NumPy name it, such as "bfloat16". Empty means plain bytes, whose Shape is ignored.
	DType string
	Shape []int64
	Data  []byte
}

// payload is the bytes of a message, wherever they are.
type payload interface {
	io.ReaderAt
	io.WriterAt
}

// spans is the payload of tensors in memory: their bytes end to end.
type spans struct {
	parts [][]byte
	ends  []int64
	size  int64
}

func join(tensors []Tensor) *spans {
	s := &spans{}
	for _, t := range tensors {
		if len(t.Data) > 0 {
			s.size += int64(len(t.Data))
			s.parts = append(s.parts, t.Data)
			s.ends = append(s.ends, s.size)
		}
	}
	return s
}

// each pairs p with the tensors' bytes from an offset on, a tensor at a time.
func (s *spans) each(p []byte, offset int64, move func(part, rest []byte) int) {
	i, _ := slices.BinarySearch(s.ends, offset+1)
	for moved := 0; moved < len(p); i++ {
		start := s.ends[i] - int64(len(s.parts[i]))
		moved += move(s.parts[i][offset+int64(moved)-start:], p[moved:])
	}
}

func (s *spans) read(p []byte, offset int64) {
	s.each(p, offset, func(part, rest []byte) int { return copy(rest, part) })
}

func (s *spans) write(p []byte, offset int64) {
	s.each(p, offset, func(part, rest []byte) int { return copy(part, rest) })
}

func (s *spans) ReadAt(p []byte, offset int64) (int, error) {
	s.read(p, offset)
	return len(p), nil
}

func (s *spans) WriteAt(p []byte, offset int64) (int, error) {
	s.write(p, offset)
	return len(p), nil
}
