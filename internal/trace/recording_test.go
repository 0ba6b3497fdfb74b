package trace

import (
	"reflect"
	"slices"
	"testing"
	"unsafe"

	"p2pd/internal/proto"
	"p2pd/internal/vectors"
)

func submit(s *Stream, tag int64) *Op {
	op := &Op{Record: Record{Operation: Send, Tag: tag}}
	s.Submit(op)
	return op
}

func tags(r *Recording) (all []int64) {
	cut := r.Cut()
	for _, record := range append(r.Read(cut.First, cut.End), cut.Unfinished...) {
		all = append(all, record.Tag)
	}
	return all
}

func TestARecordingHoldsWhatWasUnderWayWhileItRan(t *testing.T) {
	tracker := Counting()
	s := tracker.Open(Track{Group: "job"})
	submit(s, 0).End(proto.OK)
	early := submit(s, 1)
	r := tracker.Record(1<<16, true)
	early.End(proto.OK)
	spansPause := submit(s, 2)
	submit(s, 5) // it never ends
	r.Pause(true)
	spansPause.End(proto.OK)
	submit(s, 0).End(proto.OK)
	spansResume := submit(s, 3)
	r.Pause(false)
	spansResume.End(proto.OK)
	submit(s, 4).End(proto.TimedOut)
	r.Pause(true)
	submit(s, 0)
	if got, cut := tags(r), r.Cut(); !slices.Equal(got, []int64{1, 2, 3, 4, 5}) || len(cut.Periods) != 2 || cut.Dropped != 0 {
		t.Fatalf("it holds %v, as %+v", got, cut)
	}
	if r.Discard(); tracker.Listening() {
		t.Fatal("the tracker is still listening")
	}
}

func TestNewOperationsTakeNoSharedLockUnlessARecordingRuns(t *testing.T) {
	tracker := Counting()
	s := tracker.Open(Track{Group: "job"})
	work := func() { // It deadlocks if it needs a lock of the tracker's.
		tracker.listing.Lock()
		defer tracker.listing.Unlock()
		tracker.mu.Lock()
		defer tracker.mu.Unlock()
		submit(s, 0).End(proto.OK)
		tracker.Reduce(Send, 1, 1, func() {})
	}

	work()
	r := tracker.Record(1<<16, true)
	submit(s, 1).End(proto.OK)
	r.Pause(true)
	work()
	r.Pause(false)
	submit(s, 2).End(proto.OK)
	if got := tags(r); !slices.Equal(got, []int64{1, 2}) {
		t.Fatal("it holds", got)
	}
	r.Discard()
	work()
}

func TestAFullRecordingCountsWhatItDropsUntilItIsReleased(t *testing.T) {
	tracker := Counting()
	s, r := tracker.Open(Track{Group: "job"}), tracker.Record(80*RecordSize, true)
	straddler := submit(s, -1)
	for i := range int64(1000) {
		submit(s, i).End(proto.OK)
	}
	straddler.End(proto.OK)
	held, cut := tags(r), r.Cut()
	if len(held) != 71 || held[69] != 69 || held[70] != -1 || cut.Dropped != 930 {
		t.Fatalf("it dropped %d, and holds %v", cut.Dropped, held)
	}
	r.Release(cut)
	for i := range int64(20) { // these pass the end of the ring
		submit(s, i).End(proto.OK)
	}
	if held, later := tags(r), r.Cut(); len(held) != 20 || held[19] != 19 || later.Dropped != 0 || len(later.Periods) != 1 || later.Periods[0].From < cut.At {
		t.Fatalf("after the release it holds %v, as %+v", held, later)
	}
}

func TestReleasingKeepsWhatCameAfterTheCutOnItsTrack(t *testing.T) {
	tracker := Counting()
	gone, kept, r := tracker.Open(Track{Group: "gone"}), tracker.Open(Track{Group: "kept"}), tracker.Record(1<<16, true)
	submit(gone, 1).End(proto.OK)
	gone.Close()
	cut := r.Cut()
	submit(kept, 2).End(proto.OK)
	r.Release(cut)
	cut = r.Cut()
	if records := r.Read(cut.First, cut.End); len(records) != 1 || len(cut.Tracks) != 1 || cut.Tracks[records[0].Track].Group != "kept" {
		t.Fatalf("it holds %+v on %+v", records, cut.Tracks)
	}
}

func TestRecordsCrossTheWireAtTheirStatedSize(t *testing.T) {
	vectors.Check(t, "trace record", Append(nil, Record{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14}))
	want := []Record{{KindChunkOut, Recv, proto.Limit, Resent, 5, 6, 7, 8, 9, 1 << 63, 11, 12, -13, -1}}
	encoded := Append(nil, want...)
	if got := Parse(nil, encoded); !reflect.DeepEqual(got, want) || len(encoded) != RecordSize || unsafe.Sizeof(want[0]) != RecordSize {
		t.Fatalf("%d bytes gave %+v", len(encoded), got)
	}
}
