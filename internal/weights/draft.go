package weights

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"

	"p2pd/internal/proto"
	"p2pd/internal/weights/fetch"
)

// Draft is one rank's part of a version, while it is being written. One goroutine at a time may use it.
type Draft struct {
	store *Store
	key   Key
	part  part
	sizes []int32

	memory          []byte
	written, hashed int64
	allowance              // guarded by Store.mu
	encoded         []byte // its part, once it is whole; likewise
}

// Draft reserves the memory for entries. Nobody can see them until they are committed.
func (s *Store) Draft(key Key, entries []proto.Entry, listing json.RawMessage) (*Draft, error) {
	if err := checkEntries(entries); err != nil {
		return nil, proto.Errorf(proto.Invalid, "%v", err)
	}
	id := proto.Draft{Node: s.config.Node, ID: rand.Uint64()} //nolint:gosec // the token keeps jobs apart, not this
	d := &Draft{store: s, key: key, part: part{Draft: id, Entries: entries, Listing: listing}}
	described, err := json.Marshal(d.part)
	if err != nil {
		return nil, err
	}
	var size int64
	for _, e := range entries {
		size = min(size+e.Size, proto.MaxBlock)
	}
	s.mu.Lock()
	d.memory, err = s.allocate(&d.allowance, size)
	if err == nil {
		err = s.charge(&d.allowance, leastCost+describedCost*int64(len(described)+countPieces(size)*hashSize))
	}
	s.drafts[id.ID] = d
	s.mu.Unlock()
	if err == nil {
		for _, e := range entries {
			d.sizes = appendSizes(d.sizes, e.Size)
		}
		err = d.sealIfWhole()
	}
	if err != nil {
		d.Release()
		return nil, err
	}
	return d, nil
}

// ID names the draft to Commit, on any node.
func (d *Draft) ID() proto.Draft { return d.part.Draft }

// Move appends p. The hashes are of the store's own copy, which the client cannot change.
func (d *Draft) Move(p []byte, offset int64) error {
	if offset != d.written || len(p) == 0 || int64(len(p)) > int64(len(d.memory))-offset {
		return fmt.Errorf("%d bytes at offset %d do not continue a draft that has %d of %d", len(p), offset, d.written, len(d.memory))
	}
	for len(p) > 0 {
		end := d.hashed + int64(d.sizes[len(d.part.Hashes)/hashSize])
		n := copy(d.memory[d.written:end], p)
		p = p[n:]
		d.written += int64(n)

		if d.written == end {
			hash := fetch.Hash(d.memory[d.hashed:end])
			d.part.Hashes = append(d.part.Hashes, hash[:]...)
			d.hashed = end
		}
	}
	return d.sealIfWhole()
}

func (d *Draft) sealIfWhole() error {
	if d.written < int64(len(d.memory)) {
		return nil
	}
	encoded, err := json.Marshal(d.part)
	d.part.Entries, d.part.Listing = nil, nil // from here on only the JSON is read
	d.store.mu.Lock()
	defer d.store.mu.Unlock()
	d.encoded = encoded
	return err
}

// Release frees the draft, unless it has become part of a version.
func (d *Draft) Release() {
	s := d.store
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.drafts, d.ID().ID)
	s.refund(&d.allowance)
}

// wholeDraft needs s.mu.
func (s *Store) wholeDraft(key Key, id uint64) (*Draft, error) {
	switch d := s.drafts[id]; {
	case d == nil:
		return nil, proto.Errorf(proto.Aborted, "what was written on node %q is gone: its rank has left, or its daemon has restarted", s.config.Node)
	case d.key != key:
		return nil, proto.Errorf(proto.Mismatch, "a rank on node %q gave another name or token", s.config.Node)
	case d.encoded == nil:
		return nil, proto.Errorf(proto.Invalid, "a rank on node %q has not written all of its bytes", s.config.Node)
	default:
		return d, nil
	}
}

// adopt hands this node's drafts over to the replica that they are parts of.
func (s *Store) adopt(r *replica) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range r.layout.parts {
		if p.Node != s.config.Node {
			continue
		}
		d, err := s.wholeDraft(r.Key, p.ID)
		if err != nil {
			return err
		}
		rest := d.memory
		for i, size := range d.sizes {
			r.pieces.Adopt(p.first+i, rest[:size])
			rest = rest[size:]
		}

		r.mappings = append(r.mappings, d.mappings...)
		r.charged += int64(len(d.memory))
		d.allowance = allowance{charged: d.charged - int64(len(d.memory))}
		s.refund(&d.allowance)
		delete(s.drafts, p.ID)
	}
	r.settled = true
	return nil
}
