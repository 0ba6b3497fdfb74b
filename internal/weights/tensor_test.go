package weights

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/seeded"
	"p2pd/internal/weights/fetch"
)

// cut returns the bytes of a box in a tensor of 2-byte elements.
func cut(whole []byte, shape, start, extent []int64) (box []byte) {
	if len(shape) == 0 {
		return whole
	}
	row := int64(len(whole)) / shape[0]
	for i := range extent[0] {
		box = append(box, cut(whole[(start[0]+i)*row:][:row], shape[1:], start[1:], extent[1:])...)
	}
	return box
}

// assembled does what drafts, a commit and an open do, with no store.
func assembled(entries []proto.Entry, data [][]byte) (*View, error) {
	var m manifest
	var pieces [][]byte
	for i, e := range entries {
		m.Parts = append(m.Parts, part{Entries: []proto.Entry{e}, Hashes: make([]byte, countPieces(e.Size)*hashSize)})
		pieces = slices.AppendSeq(pieces, slices.Chunk(data[i], pieceSize))
	}
	l, err := m.index()
	if err != nil {
		return nil, err
	}
	return viewOf(l, pieces)
}

func viewOf(l *layout, pieces [][]byte) (*View, error) {
	node := fetch.NewNode("a", flow.New(nil, flow.DefaultLimits, 0), fetch.DefaultLimits, nil)
	r := &replica{layout: l, pieces: node.NewReplica(1, l.hashes)}
	for i, data := range pieces {
		r.pieces.Adopt(i, data)
	}
	return new(Store).view(r, proto.StoreRequest{})
}

func TestAnyGridOfShardsReadsAsTheWholeTensorAndNoneMayBeMissing(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		shape := rapid.SliceOfN(rapid.Int64Range(1, 6), 1, 4).Draw(t, "shape")
		shape[rapid.IntRange(0, len(shape)-1).Draw(t, "long")] *= rapid.SampledFrom([]int64{1, 1, 1, 2999}).Draw(t, "stretch")
		size, entries := int64(2), []proto.Entry{{Name: "w", DType: "bfloat16", Shape: shape, Start: []int64{}, Size: 2}}
		for _, length := range shape {
			size *= length
			bounds := slices.Sorted(slices.Values(append(rapid.SliceOfN(rapid.Int64Range(0, length), 0, 2).Draw(t, "cuts"), 0, length)))
			var finer []proto.Entry
			for _, e := range entries {
				for k := range len(bounds) - 1 {
					box := e
					box.Start, box.Extent = append(slices.Clone(e.Start), bounds[k]), append(slices.Clone(e.Extent), bounds[k+1]-bounds[k])
					box.Size *= bounds[k+1] - bounds[k]
					finer = append(finer, box)
				}
			}
			entries = finer
		}
		whole := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(whole)
		entries = rapid.Permutation(entries).Draw(t, "ranks")
		var data [][]byte
		for _, e := range entries {
			data = append(data, cut(whole, shape, e.Start, e.Extent))
		}
		v, err := assembled(append(entries, entries[0]), append(data, make([]byte, len(data[0])))) // of a repeat, the first counts
		if err != nil {
			t.Fatal(err)
		}
		from := rapid.Int64Range(0, size-1).Draw(t, "from")
		got := make([]byte, size)
		if v.Move(got[from:], from) != nil || v.Move(got[:from], 0) != nil || !bytes.Equal(got, whole) || v.Move(got, 1) == nil {
			t.Fatal("the bytes differ, or more can be read than there are")
		}
		if i := slices.IndexFunc(entries, func(e proto.Entry) bool { return e.Size > 0 }); len(entries) > 1 {
			if _, err := assembled(slices.Delete(entries, i, i+1), slices.Delete(data, i, i+1)); err == nil || !strings.Contains(err.Error(), "must publish") {
				t.Fatalf("a missing shard gave %v", err)
			}
		}
	})
}

func TestShardsThatCannotBeOneTensorAreRefused(t *testing.T) {
	rows := func(start, count int64) proto.Entry {
		return proto.Entry{Name: "w", DType: "int8", Shape: []int64{4}, Start: []int64{start}, Extent: []int64{count}, Size: count}
	}
	other, unknown, self := rows(2, 2), rows(2, 2), "w"
	other.DType, unknown.Size = "uint8", 3
	for words, entries := range map[string][]proto.Entry{
		"overlap at 2":           {rows(0, 3), rows(2, 2)},
		"no shard holds 1 to 1":  {rows(0, 1), rows(2, 2)},
		"does not lie in":        {rows(3, 2)},
		"an earlier rank has":    {rows(0, 2), other},
		"3 bytes are not int8":   {unknown},
		"tied to no earlier":     {{Name: "w", SameAs: &self}},
		"-1 bytes are not other": {{Name: "w", DType: "other", Size: -1}},
	} {
		if _, err := assembled(entries, make([][]byte, len(entries))); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
	}
}
