package weights

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"p2pd/internal/proto"
)

const (
	// streamPoll is how often a stream looks for new pieces. Waking for each piece would cost the client a trip for each.
	streamPoll = 10 * time.Millisecond
	// lookahead is the segments that one look goes through. It exceeds what is on its way, and keeps an answer well inside a frame.
	lookahead = 4096
	// segmentCost is the memory of one, which counts against the store's limit.
	segmentCost = 64
)

// Stream is a view that is read while its pieces arrive, by a client that stores them:
//
//	open ── the client shows what it has (compare.go) ── the first Next fetches the rest ──▶ Next, until nothing is left
type Stream struct {
	*View
	waiter *waiter

	// mu guards the rest. It is taken after Session.mu, and before Store.mu.
	mu       sync.Mutex
	segments []segment // in the view's order; once it has started, those that Next has yet to give, as they will arrive
	left     int64     // their bytes, once it has started
	compared int64     // the least offset that a comparison may still get
	started  bool
	scratch  []segment // saves an allocation for each look

	unreserve func() // lets the publishers give the version up
	ctx       context.Context
	cancel    context.CancelFunc
	fetched   chan struct{} // closed once err is set
	err       error
}

// segment is the least range of a view that consists of whole pieces: one piece, or all of a tensor whose shards interleave.
type segment struct {
	proto.Range
	tensor  *tensor
	start   int64 // of the tensor, in the view
	last    int   // the piece that arrives last
	pieces  int
	matched int // how many of them the client has shown that it has
}

func (t *tensor) isInterleaved() bool { return len(t.bounds) > 1 }

func (v *View) segments() (segments []segment) {
	for i, t := range v.tensors {
		start := v.ends[i] - t.Size
		if t.isInterleaved() {
			pieces := piecesOf([]*tensor{t})
			segments = append(segments, segment{Range: proto.Range{Offset: start, Size: t.Size}, tensor: t, start: start, last: slices.Max(pieces), pieces: len(pieces)})
			continue
		}

		offset := start
		for _, s := range t.shards {
			for k := range countPieces(s.size) {
				size := int64(v.replica.layout.sizes[s.first+k])
				segments = append(segments, segment{Range: proto.Range{Offset: offset, Size: size}, tensor: t, start: start, last: s.first + k, pieces: 1})
				offset += size
			}
		}
	}
	return segments
}

func (s segment) appendPieces(pieces []int) []int {
	if s.tensor.isInterleaved() {
		return append(pieces, piecesOf([]*tensor{s.tensor})...)
	}
	return append(pieces, s.last)
}

// stream takes the view over, even if it fails.
func (s *Store) stream(v *View, client *waiter) (*Stream, error) {
	var most int64 // segments
	for _, t := range v.tensors {
		most += int64(countPieces(t.Size) + len(t.shards))
	}
	s.mu.Lock()
	err := s.charge(&v.allowance, most*segmentCost)
	whole := v.replica.isWhole()
	s.mu.Unlock()
	if err != nil {
		v.Release()
		return nil, err
	}

	st := &Stream{View: v, waiter: client, segments: v.segments(), unreserve: func() {}, fetched: make(chan struct{})}
	st.ctx, st.cancel = context.WithCancel(s.ctx)
	s.noteComparing(client, true)
	if !whole {
		// Comparing can take minutes, in which newer versions must not displace this one.
		st.unreserve = sync.OnceFunc(s.reserve(v.replica.layout.publishers(), v.replica.ID, 0))
	}
	return st, nil
}

// start fetches what the client does not have. It needs st.mu.
func (st *Stream) start() {
	st.started = true
	st.store.noteComparing(st.waiter, false)
	st.segments = slices.DeleteFunc(st.segments, func(s segment) bool { return s.matched == s.pieces })
	slices.SortStableFunc(st.segments, func(a, b segment) int { return cmp.Compare(a.last, b.last) })

	var pieces []int
	for _, s := range st.segments {
		pieces = s.appendPieces(pieces)
		st.left += s.Size
	}
	slices.Sort(pieces)
	go func() {
		st.err = st.store.complete(st.ctx, st.replica, slices.Compact(pieces))
		st.store.removeWaiter(st.waiter, st.outcomeOf(st.err), st.Size())
		st.unreserve()
		close(st.fetched)
	}()
}

// Next waits for ranges that it has not given before, and that can be read now. If ctx ends, the pieces keep coming.
func (st *Stream) Next(ctx context.Context) (proto.Available, error) {
	for ended := false; ; {
		available, err := st.take()
		switch {
		case err != nil:
			return available, err
		case len(available.Ranges) > 0 || available.Left == 0:
			return available, nil
		case ended:
			return available, st.failure()
		}

		select {
		case <-st.fetched:
			ended = true
		case <-time.After(streamPoll):
		case <-ctx.Done():
			return available, st.unfinished()
		}
	}
}

// take removes the segments whose pieces are held. A piece on a slow link does not keep those behind it from the disk.
func (st *Stream) take() (available proto.Available, err error) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.ctx.Err() != nil {
		return available, proto.Errorf(proto.Aborted, "the version has been closed")
	}
	if !st.started {
		st.start()
	}

	waiting := st.scratch[:0]
	ahead := st.segments[:min(lookahead, len(st.segments))]
	for _, s := range ahead {
		if !st.isHeld(s) {
			waiting = append(waiting, s)
			continue
		}
		available.Ranges = proto.AppendRange(available.Ranges, s.Range)
		st.left -= s.Size
	}
	st.segments = st.segments[len(ahead)-len(waiting):]
	copy(st.segments, waiting)
	st.scratch = waiting

	available.Left = st.left
	return available, nil
}

func (st *Stream) isHeld(s segment) bool {
	pieces := st.replica.pieces
	if !pieces.Has(s.last) {
		return false
	}
	return s.pieces == 1 || !slices.ContainsFunc(s.appendPieces(nil), func(i int) bool { return !pieces.Has(i) })
}

// failure is why the fetch has ended with pieces missing.
func (st *Stream) failure() error {
	_, final := errors.AsType[*proto.Error](st.err)
	if final {
		return st.err
	}
	return &Lost{st.replica.Number, st.err.Error(), proto.CulpritOf(st.err).Node}
}

// unfinished is the error for a wait that has ended first.
func (st *Stream) unfinished() error {
	st.store.mu.Lock()
	current := st.replica.download
	st.store.mu.Unlock()
	if current == nil {
		return proto.Blame(proto.AtNode(st.store.config.Node), fmt.Errorf("version %d is waiting for room in the store", st.replica.Number))
	}
	return current.unfinished()
}

// Release must be called once. A download that has begun goes on.
func (st *Stream) Release() {
	st.mu.Lock()
	st.cancel()
	started := st.started
	st.mu.Unlock()
	if started {
		<-st.fetched
	}
	st.store.removeWaiter(st.waiter, proto.Cancelled, 0)
	st.unreserve()
	st.View.Release()
}
