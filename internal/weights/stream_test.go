package weights

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"p2pd/internal/proto"
)

const rows, columns = 300, 1000 // of 2-byte elements; half of them take two pieces

// publishShards publishes the same bytes as two tensors, cut by rows and by columns between two ranks.
func publishShards(t *testing.T, s *Store, whole []byte) {
	shape := []int64{rows, columns}
	var drafts []proto.Draft
	for rank := range int64(2) {
		entries := []proto.Entry{
			{Name: "by rows", Start: []int64{rank * rows / 2, 0}, Extent: []int64{rows / 2, columns}},
			{Name: "by columns", Start: []int64{0, rank * columns / 2}, Extent: []int64{rows, columns / 2}},
		}
		var data []byte
		for i, e := range entries {
			entries[i].DType, entries[i].Shape, entries[i].Size = "bfloat16", shape, rows*columns
			data = append(data, cut(whole, shape, e.Start, e.Extent)...)
		}
		draft, err := s.Draft(policy, entries, nil)
		must(t, err)
		defer draft.Release()
		must(t, draft.Move(data, 0))
		drafts = append(drafts, draft.ID())
	}
	_, err := s.commit(t.Context(), policy, proto.StoreRequest{Drafts: drafts})
	must(t, err)
}

func TestAStreamGivesJustWhatTheClientHasNotShownToBeRight(t *testing.T) {
	const size, half = 2 * rows * columns, rows * columns
	s := newTestCluster(t, "trainer").nodes["trainer"].store
	whole := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(whole)
	publishShards(t, s, whole)
	right := slices.Concat(whole, whole)

	for name, c := range map[string]struct {
		wrong, gap int // offsets, or 0
		want       []proto.Range
	}{
		"all is right":               {},
		"a wrong byte in rows":       {wrong: half + 1, want: []proto.Range{{Offset: half, Size: pieceSize}}},
		"a gap in rows":              {gap: pieceSize + 7000, want: []proto.Range{{Offset: pieceSize, Size: half - pieceSize}}},
		"a wrong byte among columns": {wrong: 2*size - 1, want: []proto.Range{{Offset: size, Size: size}}},
		"a gap among columns":        {gap: size + 7000, want: []proto.Range{{Offset: size, Size: size}}},
	} {
		client := s.addWaiter(policy, proto.StoreRequest{}, 1)
		view, err := s.open(t.Context(), client, proto.StoreRequest{Stream: true})
		must(t, err)
		stream, err := s.stream(view, client)
		must(t, err)
		kept := bytes.Clone(right)
		if c.wrong > 0 {
			kept[c.wrong]++
		}

		const slice = 777
		comparison := stream.Compare()
		for offset := 0; offset < len(kept); offset += slice {
			if c.gap == 0 || c.gap/slice != offset/slice {
				must(t, comparison.Move(kept[offset:min(offset+slice, len(kept))], int64(offset)))
			}
		}
		if comparison.Move(kept[:1], 0) == nil {
			t.Fatal("it took an offset twice")
		}

		got, err := stream.Next(t.Context())
		if err != nil || got.Left != 0 || !slices.Equal(got.Ranges, c.want) {
			t.Errorf("%s: got %+v and %v, want %v", name, got, err, c.want)
		}
		if stream.Compare().Move(kept[:1], 0) == nil {
			t.Fatal("it compared after the start")
		}
		stream.Release()
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
