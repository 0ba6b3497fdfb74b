package client

import (
	"cmp"
	"encoding/json"
	"slices"

	"p2pd/internal/folder"
	"p2pd/internal/proto"
	"p2pd/internal/safetensors"
)

// fileLayout says where each byte of an open version goes.
type fileLayout struct {
	listing folder.Listing
	header  []byte   // of the safetensors file, if one is being made
	extents []extent // in the order of the version's bytes
	size    int64    // of them all
}

// extent is the span of a file that takes the version's bytes from start on.
type extent struct {
	folder.Span
	start int64
}

func layOut(opened proto.Opened) (l fileLayout, err error) {
	var spans []folder.Span
	if opened.Listing != nil {
		err = json.Unmarshal(opened.Listing, &l.listing)
		spans = l.listing.Without(nil)
	} else {
		spans, err = l.layOutTensors(opened.Entries, opened.Skeleton)
	}
	for _, s := range spans {
		l.extents = append(l.extents, extent{s, l.size})
		l.size += s.Size
	}
	return l, err
}

func (l *fileLayout) layOutTensors(entries []proto.Entry, skeleton string) (spans []folder.Span, err error) {
	tensors := make([]safetensors.Tensor, len(entries))
	for i, e := range entries {
		tensors[i] = safetensors.Tensor{Name: e.Name, DType: e.DType, Shape: e.Shape, Size: e.Size}
	}
	header, size, err := safetensors.Lay(tensors, skeleton)
	if err != nil {
		return nil, err
	}

	l.header = header
	l.listing = folder.Listing{Name: []byte(tensorsFile), Entries: []folder.Entry{{Size: size, Mode: 0o666, Tensors: len(tensors)}}}
	for _, t := range tensors {
		spans = folder.Append(spans, folder.Span{Offset: t.Offset, Size: t.Size})
	}
	return spans, nil
}

// locate returns the rest of the extent that has the version's byte at offset. It reports false if none has.
func (l *fileLayout) locate(offset int64) (folder.Span, bool) {
	i, _ := slices.BinarySearchFunc(l.extents, offset+1, func(e extent, end int64) int { return cmp.Compare(e.start+e.Size, end) })
	if i == len(l.extents) {
		return folder.Span{}, false
	}
	e := l.extents[i]
	skipped := offset - e.start
	return folder.Span{Entry: e.Entry, Offset: e.Offset + skipped, Size: e.Size - skipped}, true
}

// rangesIn returns, in order, the ranges of the version that go into the given spans, which are in order too.
func (l *fileLayout) rangesIn(spans []folder.Span) (ranges []proto.Range) {
	for _, e := range l.extents {
		first, _ := slices.BinarySearchFunc(spans, e, func(s folder.Span, e extent) int {
			return cmp.Or(cmp.Compare(s.Entry, e.Entry), cmp.Compare(s.End(), e.Offset+1))
		})
		for _, s := range spans[first:] {
			if s.Entry != e.Entry || s.Offset >= e.End() {
				break
			}
			from, to := max(s.Offset, e.Offset), min(s.End(), e.End())
			ranges = proto.AppendRange(ranges, proto.Range{Offset: e.start + from - e.Offset, Size: to - from})
		}
	}
	return ranges
}
