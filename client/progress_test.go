package client

import (
	"reflect"
	"testing"

	"p2pd/internal/folder"
)

func TestAMessageThatStartsOverCountsOnceAndIsWholeOnlyWhenDelivered(t *testing.T) {
	m := meter{progress: new(progress), size: 100, release: func(int64) {}}
	for _, step := range []struct {
		offset int64
		length int
		done   int64
	}{{0, 20, 20}, {60, 20, 40}, {0, 10, 40}, {10, 30, 60}, {40, 50, 90}, {0, 90, 90}, {90, 10, 99}} {
		m.note(step.offset, step.length)
		if m.progress.done != step.done {
			t.Fatalf("after %+v, %d are done", step, m.progress.done)
		}
	}
	m.delivered()
	if m.progress.done != 100 {
		t.Fatal(m.progress.done)
	}
}

func TestPartsAreBoundedAndEachIsOfOneFile(t *testing.T) {
	span := func(entry int, offset, size int64) folder.Span {
		return folder.Span{Entry: entry, Offset: offset, Size: size}
	}
	got := cutParts([]folder.Span{span(1, 0, 5), span(1, 10, 2*partSize), span(2, 0, 1)})
	want := []part{{span(1, 0, 5), span(1, 10, partSize-5)}, {span(1, partSize+5, partSize)}, {span(1, 2*partSize+5, 5)}, {span(2, 0, 1)}}
	if !reflect.DeepEqual(got, want) {
		t.Fatal(got)
	}
}
