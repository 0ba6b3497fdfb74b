package trace

import (
	"sync"
	"sync/atomic"
	"time"
)

// Tracker holds one node's streams and recordings.
type Tracker struct {
	// Now must be above 0, and never go back.
	Now   func() time.Duration
	ended func(*Record)

	// listing guards streams. It is taken before their own locks.
	listing sync.Mutex
	streams map[*Stream]bool

	// horizon is the time from which no recording wants what is submitted, or 0 if there is no recording.
	// It keeps the data path off mu while all are paused or stopped, as a named one may be for an hour.
	horizon atomic.Int64
	// mu guards the recordings, and the fetches that have not ended. Nothing else is locked under it.
	mu         sync.Mutex
	recordings map[*Recording]bool
	fetches    map[*Fetch]bool
}

// New returns a tracker that calls ended once for each operation.
func New(now func() time.Duration, ended func(*Record)) *Tracker {
	return &Tracker{Now: now, ended: ended, streams: map[*Stream]bool{}, recordings: map[*Recording]bool{}, fetches: map[*Fetch]bool{}}
}

// Open starts a rank's stream.
func (t *Tracker) Open(track Track) *Stream {
	s := &Stream{Track: track, tracker: t}
	t.listing.Lock()
	defer t.listing.Unlock()
	t.streams[s] = true
	return s
}

// still runs look while no operation begins or ends and nothing is recorded.
func (t *Tracker) still(look func()) {
	t.listing.Lock()
	defer t.listing.Unlock()
	for s := range t.streams {
		s.mu.Lock()
		defer s.mu.Unlock() // All are held at once.
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	look()
}

// Listening reports whether Add may have a use for a record.
func (t *Tracker) Listening() bool { return t.horizon.Load() != 0 }

// Add offers every recording something that has just ended.
func (t *Tracker) Add(track Track, record Record) {
	horizon := time.Duration(t.horizon.Load())
	if horizon == 0 || record.Submitted >= horizon {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.recordings {
		r.add(track, record)
	}
}

// Reduce runs work, which makes so many bytes of the result of the collective with the given number.
func (t *Tracker) Reduce(operation Operation, seq uint64, bytes int64, work func()) {
	if !t.Listening() {
		work()
		return
	}
	began := t.Now()
	work()
	t.Add(Track{}, Record{Kind: KindReduction, Operation: operation, Seq: seq, Bytes: bytes, Submitted: began, Started: began, Ended: t.Now()})
}

// Counting returns a tracker for simulations, whose clock advances by one each time that it is read.
func Counting() *Tracker {
	var now time.Duration
	return New(func() time.Duration { now++; return now }, func(*Record) {})
}
