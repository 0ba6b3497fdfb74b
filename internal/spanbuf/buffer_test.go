package spanbuf

import (
	"bytes"
	"errors"
	"testing"
	"time"
)

func take(t *testing.T, r Reader) (found []Span, dropped int64) {
	t.Helper()
	encoded, dropped, err := r.Take(nil)
	if err == nil {
		err = Parse(encoded, func(s Span) { found = append(found, s) })
	}
	if err != nil {
		t.Fatal(err)
	}
	return found, dropped
}

func TestSpansCrossTheEndOfTheRingAndTheRestAreCounted(t *testing.T) {
	const count = 1000
	memory := make([]byte, Size)
	w := NewWriter(memory)
	long := bytes.Repeat([]byte("0123456789"), 200)
	for range 3 {
		for i := range time.Duration(count) {
			w.Write(Span{Start: i, End: i + 1, Name: long, Args: long})
		}

		found, dropped := take(t, NewReader(memory)) // Each time it is a new daemon.
		if dropped == 0 || len(found)+int(dropped) != count {
			t.Fatal(len(found), dropped)
		}
		for i, s := range found {
			if s.Start != time.Duration(i) || s.End != s.Start+1 || !bytes.Equal(s.Name, long[:MaxName]) || !bytes.Equal(s.Args, long[:MaxArgs]) {
				t.Fatalf("span %d is %+v", i, s)
			}
		}
	}
}

func TestNonsenseInTheBufferIsAnError(t *testing.T) {
	for _, positions := range [][2]int64{{0, capacity + 1}, {9, 8}, {-8, 8}} {
		r := NewReader(make([]byte, Size))
		r.read.Store(positions[0])
		r.written.Store(positions[1])
		if _, _, err := r.Take(nil); !errors.Is(err, ErrCorrupt) {
			t.Error(positions, err)
		}
	}

	w := NewWriter(make([]byte, Size))
	w.Write(Span{Row: []byte("row"), Name: []byte("name"), Args: []byte("{}")})
	for size := 1; size < len(w.encoded); size++ {
		if err := Parse(w.encoded[:size], func(s Span) { t.Error(s) }); !errors.Is(err, ErrCorrupt) {
			t.Error(size, err)
		}
	}
}

func TestTheOffsetAllowsForTheTimeOnTheWayUnlessTheTimeOfDayIsFaked(t *testing.T) {
	const year = int64(365 * 24 * time.Hour)
	daemon := Clock{Monotonic: 1000, Wall: 50 * year}
	for behind, want := range map[int64]time.Duration{300: 600, year: 900, -year: 900} {
		if got := Offset(Clock{Monotonic: 100, Wall: daemon.Wall - behind}, daemon); got != want {
			t.Errorf("with the client's time of day %d ns behind, the offset is %d", behind, got)
		}
	}
}
