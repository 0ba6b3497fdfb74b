package weights

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"

	"p2pd/chunk"
	"p2pd/internal/dtype"
	"p2pd/internal/proto"
	"p2pd/internal/weights/fetch"
)

const (
	// pieceSize is the most that is verified and passed on as one. It is small because each node of a chain waits for a whole piece.
	pieceSize = chunk.BlockSize
	hashSize  = fetch.HashSize
	maxDims   = 64
)

// manifest says what a version consists of. Its pieces are numbered in the order of the parts and their entries.
type manifest struct {
	Key      Key
	Number   int64
	Parts    []part
	Metadata json.RawMessage `json:",omitempty"`
	Skeleton string          `json:",omitempty"`
}

// part is a finished draft.
type part struct {
	Draft   proto.Draft
	Entries []proto.Entry
	Listing json.RawMessage `json:",omitempty"`
	Hashes  []byte
}

// layout is a manifest, checked and indexed.
type layout struct {
	parts    []placedPart
	tensors  []*tensor
	named    map[tensorID]*tensor
	sizes    []int32 // by piece
	hashes   []byte
	listing  json.RawMessage
	metadata json.RawMessage
	skeleton string
}

type placedPart struct {
	proto.Draft
	first int // piece
}

type tensorID struct {
	name   string
	filler bool
}

// Each entry is cut from its own start, so that it lines up with the same entry of another version whatever else has changed.
func countPieces(size int64) int { return int((size + pieceSize - 1) / pieceSize) }

func appendSizes(sizes []int32, size int64) []int32 {
	for ; size > 0; size -= pieceSize {
		sizes = append(sizes, int32(min(size, pieceSize)))
	}
	return sizes
}

// checkEntries refuses what could be no part of any version.
func checkEntries(entries []proto.Entry) error {
	seen := make(map[tensorID]*proto.Entry, len(entries))
	for i, e := range entries {
		box := e.Shape
		if e.Start != nil {
			box = e.Extent
		}
		switch {
		case seen[tensorID{e.Name, e.Filler}] != nil:
			return fmt.Errorf("two tensors are named %q", e.Name)
		case e.SameAs != nil && (!alike(e, seen[tensorID{name: *e.SameAs}]) || e.Size != 0):
			return fmt.Errorf("%q is tied to no earlier tensor of its dtype and shape", e.Name)
		case e.SameAs == nil && (e.Size > proto.MaxBlock || !dtype.Fits(e.DType, box, e.Size)):
			return fmt.Errorf("%q: %d bytes are not %s of shape %v", e.Name, e.Size, e.DType, box)
		case e.Start != nil && !inside(e):
			return fmt.Errorf("%q: a shard of shape %v at %v does not lie in shape %v", e.Name, e.Extent, e.Start, e.Shape)
		}
		seen[tensorID{e.Name, e.Filler}] = &entries[i]
	}
	return nil
}

func alike(e proto.Entry, other *proto.Entry) bool {
	return other != nil && e.DType == other.DType && slices.Equal(e.Shape, other.Shape)
}

func inside(e proto.Entry) bool {
	if len(e.Shape) > maxDims || len(e.Start) != len(e.Shape) || len(e.Extent) != len(e.Shape) {
		return false
	}
	for d, length := range e.Shape {
		if length < 0 || e.Start[d] < 0 || e.Extent[d] > length-e.Start[d] {
			return false
		}
	}
	return true
}

func (m manifest) index() (*layout, error) {
	l := &layout{named: map[tensorID]*tensor{}, metadata: m.Metadata, skeleton: m.Skeleton}
	for rank, p := range m.Parts {
		if err := l.add(p); err != nil {
			return nil, fmt.Errorf("rank %d: %w", rank, err)
		}
	}
	for _, t := range l.tensors {
		if err := t.assemble(); err != nil {
			return nil, fmt.Errorf("%q: %w", t.Name, err)
		}
	}
	if len(m.Parts) == 1 {
		l.listing = m.Parts[0].Listing
	}
	return l, nil
}

func (l *layout) add(p part) error {
	if err := checkEntries(p.Entries); err != nil {
		return err
	}
	l.parts = append(l.parts, placedPart{p.Draft, len(l.sizes)})
	l.hashes = append(l.hashes, p.Hashes...)

	own := make(map[tensorID]shard, len(p.Entries))
	for _, e := range p.Entries {
		if (len(l.sizes)+countPieces(e.Size))*hashSize > len(l.hashes) {
			return fmt.Errorf("%q has no hashes", e.Name)
		}
		id := tensorID{e.Name, e.Filler}
		t := l.named[id]
		if t == nil {
			t = &tensor{Entry: e}
			l.named[id] = t
			l.tensors = append(l.tensors, t)
		}
		if !alike(e, &t.Entry) {
			return fmt.Errorf("it has %q as %s %v, where an earlier rank has %s %v", e.Name, e.DType, e.Shape, t.DType, t.Shape)
		}
		own[id] = shard{start: e.Start, extent: e.Extent, size: e.Size, first: len(l.sizes)}
		if e.SameAs != nil { // to this rank's tensor of that name, whatever other ranks have under it
			own[id] = own[tensorID{name: *e.SameAs}]
		}
		t.shards = append(t.shards, own[id])
		l.sizes = appendSizes(l.sizes, e.Size)
	}
	if len(l.sizes)*hashSize != len(l.hashes) {
		return fmt.Errorf("it has %d bytes of hashes for %d pieces", len(l.hashes), len(l.sizes))
	}
	return nil
}

// digest is equal for tensors that hold the same bytes in the same shards.
func (l *layout) digest(t *tensor) xxh3.Uint128 {
	described := fmt.Append(nil, t.DType, t.Shape, t.bounds)
	for _, s := range t.shards {
		described = append(described, l.hashes[s.first*hashSize:][:countPieces(s.size)*hashSize]...)
	}
	return xxh3.Hash128(described)
}

// publisher returns the node on which a piece was written.
func (l *layout) publisher(piece int) string {
	after, _ := slices.BinarySearchFunc(l.parts, piece+1, func(p placedPart, piece int) int { return p.first - piece })
	return l.parts[after-1].Node
}

func (l *layout) publishers() (nodes []string) {
	for _, p := range l.parts {
		nodes = append(nodes, p.Node)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

// piecesOf lists each piece once, in the order in which every node fetches them.
func piecesOf(tensors []*tensor) (pieces []int) {
	for _, t := range tensors {
		for _, s := range t.shards {
			for i := range countPieces(s.size) {
				pieces = append(pieces, s.first+i)
			}
		}
	}
	slices.Sort(pieces)
	return slices.Compact(pieces)
}

// counterparts returns, for each piece, the one that holds the same elements in another version, or fetch.NoPiece.
func (l *layout) counterparts(other *layout) []int {
	pieces := slices.Repeat([]int{fetch.NoPiece}, len(l.sizes))
	for id, t := range l.named {
		old := other.named[id]
		if old == nil || old.DType != t.DType || len(old.shards) != len(t.shards) {
			continue
		}
		for k, s := range t.shards {
			for i := range min(countPieces(s.size), countPieces(old.shards[k].size)) {
				if theirs := old.shards[k].first + i; other.sizes[theirs] == l.sizes[s.first+i] {
					pieces[s.first+i] = theirs
				}
			}
		}
	}
	return pieces
}
