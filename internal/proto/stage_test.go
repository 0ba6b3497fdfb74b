package proto

import (
	"bytes"
	"testing"
)

func TestCopiesShareAFrameOnlyWithThoseJustBeforeThem(t *testing.T) {
	copies := make([]Copy, maxCopies+1)
	for i := range copies {
		copies[i] = Copy{Offset: int64(i), Length: 1, Slot: 4096, Drain: i%2 == 0}
	}
	var merger StageMerger
	var got []byte
	ask := func(op uint64, ticket int64, requests ...Copy) {
		for i, request := range requests {
			got = merger.Append(got, op, ticket+int64(i), request)
		}
	}
	ask(1, 1, copies[:3]...)
	ask(2, 4, copies[0])
	ask(1, 4, copies[0])
	got = Arrived{3}.Append(got)
	ask(1, 5, copies[0])
	ask(1, 7, copies...)

	var want []byte
	for _, f := range []interface{ Append([]byte) []byte }{
		Stage{1, 1, copies[:3]}, Stage{2, 4, copies[:1]}, Stage{1, 4, copies[:1]}, Arrived{3}, Stage{1, 5, copies[:1]},
		Stage{1, 7, copies[:maxCopies]}, Stage{1, 7 + maxCopies, copies[maxCopies:]},
	} {
		want = f.Append(want)
	}
	if !bytes.Equal(got, want) {
		t.Fatalf("the frames take %d bytes, and should take %d, or else differ", len(got), len(want))
	}
}
