package weights

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"
)

// Comparison checks bytes that a client has kept against the hashes of a stream's version. What matches is not fetched.
// The bytes themselves go nowhere, so a client can mislead nobody but itself.
type Comparison struct {
	stream *Stream

	// A shard's bytes come in order, even where a tensor's shards interleave. So each shard of one tensor has one piece under way.
	start   int64                 // of that tensor, in the view
	partial map[int]*partialPiece // by the shard's first piece
}

type partialPiece struct {
	hasher xxh3.Hasher
	next   int64 // in the shard; a piece that the client has only part of never gets its hash
}

// Compare returns a handle to be written before the first Next.
func (st *Stream) Compare() *Comparison {
	return &Comparison{stream: st, partial: map[int]*partialPiece{}}
}

// Move takes the client's copy of the view's bytes at offset. Offsets must rise, and may leave gaps.
func (c *Comparison) Move(p []byte, offset int64) error {
	st := c.stream
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.started {
		return errors.New("the fetch has begun, so it is too late to compare")
	}
	if offset < st.compared || int64(len(p)) > st.Size()-offset {
		return fmt.Errorf("%d bytes at offset %d are not between %d and %d", len(p), offset, st.compared, st.Size())
	}

	for len(p) > 0 {
		i, _ := slices.BinarySearchFunc(st.segments, offset+1, func(s segment, end int64) int { return cmp.Compare(s.End(), end) })
		n := c.hash(&st.segments[i], p, offset)
		p = p[n:]
		offset += n
	}
	st.compared = offset
	return nil
}

// hash takes as much of p as continues one piece, and returns how much that is.
func (c *Comparison) hash(seg *segment, p []byte, offset int64) int64 {
	if seg.start != c.start {
		c.start = seg.start
		clear(c.partial)
	}
	s, at, run := seg.tensor.locate(offset - seg.start)
	l := c.stream.replica.layout
	piece := s.first + int(at/pieceSize)
	rest := int64(l.sizes[piece]) - at%pieceSize
	n := min(int64(len(p)), run, rest)

	partial := c.partial[s.first]
	if partial == nil {
		partial = new(partialPiece)
		c.partial[s.first] = partial
	}
	if at%pieceSize == 0 {
		partial.hasher.Reset()
		partial.next = at
	}
	if partial.next != at {
		return n
	}
	_, _ = partial.hasher.Write(p[:n]) // it cannot fail
	partial.next += n

	if n == rest && partial.hasher.Sum128().Bytes() == [hashSize]byte(l.hashes[piece*hashSize:]) {
		seg.matched++
	}
	return n
}

// Release has nothing to free.
func (*Comparison) Release() {}
