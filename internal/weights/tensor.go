package weights

import (
	"errors"
	"fmt"
	"slices"

	"p2pd/internal/proto"
)

// tensor is a whole one, which may lie in shards. They must form a grid, as those of a DTensor do.
type tensor struct {
	proto.Entry
	shards []shard   // in row-major order of the grid
	bounds [][]int64 // where each dimension is cut, from 0 to its length, up to the last one that is
	row    int64     // the bytes in one step along that dimension
}

type shard struct {
	start, extent []int64 // nil if it is the whole tensor
	size          int64
	first         int // piece
}

// assemble drops the shards that repeat others, and checks that the rest cover the tensor exactly.
func (t *tensor) assemble() error {
	t.Start, t.Extent, t.SameAs = nil, nil, nil
	if i := slices.IndexFunc(t.shards, func(s shard) bool { return s.start == nil || slices.Equal(s.extent, t.Shape) }); i >= 0 {
		t.shards, t.Size = t.shards[i:i+1], t.shards[i].size
		return nil
	}
	t.shards = slices.DeleteFunc(t.shards, func(s shard) bool { return s.size == 0 })
	slices.SortStableFunc(t.shards, func(a, b shard) int { return slices.Compare(a.start, b.start) })
	t.shards = slices.CompactFunc(t.shards, func(a, b shard) bool { return slices.Equal(a.start, b.start) && slices.Equal(a.extent, b.extent) })
	t.Size = 0
	if slices.Contains(t.Shape, 0) {
		return nil
	}
	cells := 1
	for d := range t.Shape {
		bounds, err := t.cuts(d)
		if err != nil {
			return err
		}
		t.bounds, cells = append(t.bounds, bounds), min(cells*(len(bounds)-1), len(t.shards)+1)
	}
	if cells != len(t.shards) || cells < 2 {
		return errors.New("its shards leave gaps: every rank that holds one must publish")
	}
	for len(t.bounds[len(t.bounds)-1]) == 2 {
		t.bounds = t.bounds[:len(t.bounds)-1]
	}
	for _, s := range t.shards {
		row := s.size
		for _, length := range s.extent[:len(t.bounds)] {
			if row%length != 0 {
				return fmt.Errorf("a shard of shape %v cannot have %d bytes", s.extent, s.size)
			}
			row /= length
		}
		if t.row != 0 && row != t.row {
			return errors.New("its shards have elements of different sizes")
		}
		t.row, t.Size = row, t.Size+s.size
	}
	return nil
}

func (t *tensor) cuts(d int) ([]int64, error) {
	var spans [][2]int64
	for _, s := range t.shards {
		spans = append(spans, [2]int64{s.start[d], s.start[d] + s.extent[d]})
	}
	slices.SortFunc(spans, func(a, b [2]int64) int { return slices.Compare(a[:], b[:]) })
	bounds := []int64{0}
	for _, span := range append(slices.Compact(spans), [2]int64{t.Shape[d], t.Shape[d]}) {
		switch end := bounds[len(bounds)-1]; {
		case span[0] > end:
			return nil, fmt.Errorf("no shard holds %d to %d of dimension %d: every rank that holds one must publish", end, span[0]-1, d)
		case span[0] < end:
			return nil, fmt.Errorf("its shards overlap at %d of dimension %d", span[0], d)
		}
		bounds = append(bounds, span[1])
	}
	return bounds[:len(bounds)-1], nil
}

// locate finds a byte of the tensor, and how many that follow it there follow it in the shard too.
func (t *tensor) locate(offset int64) (s shard, at, run int64) {
	if len(t.shards) == 1 {
		return t.shards[0], offset, t.Size - offset
	}
	rows, within := offset/t.row, offset%t.row
	cell, cells, stride := 0, 1, t.row
	for d, bounds := range slices.Backward(t.bounds) {
		i := rows % t.Shape[d]
		rows /= t.Shape[d]
		next, _ := slices.BinarySearch(bounds, i+1)
		if run == 0 {
			run = (bounds[next]-i)*t.row - within
		}
		cell, cells = cell+(next-1)*cells, cells*(len(bounds)-1)
		at, stride = at+(i-bounds[next-1])*stride, stride*(bounds[next]-bounds[next-1])
	}
	return t.shards[cell], at + within, run
}
