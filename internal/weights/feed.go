package weights

import (
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/stripe"
)

// maxFeeds allows for 4,096 nodes that fetch at once, each with a pass and two reservations. One past it tries elsewhere.
const maxFeeds = 3 * 4096

type feedID struct {
	node     string
	transfer uint64
}

// feed is the sending end of another node's pass.
type feed struct {
	feedID
	replica, base *replica
	parked        map[int]int // pieces that are on their way here, each with its counterpart in the base
	sending       map[int]bool
	used          time.Time
}

// heardWant needs s.mu.
func (s *Store) heardWant(node string, m message) {
	id := feedID{node, m.transfer}
	f := s.feeds[id]
	if r := s.replicas[m.version]; f == nil && r != nil && !r.deleted && len(s.feeds) < maxFeeds {
		f = &feed{feedID: id, replica: r, base: s.replicas[m.base], parked: map[int]int{}, sending: map[int]bool{}}
		if s.feeds[id], r.feeds[f], r.used = f, true, awake.Now(); f.base != nil {
			f.base.underlies++
		}
	}
	if f != nil {
		f.used = awake.Now()
	}
	var lacks []wanted
	for _, w := range m.pieces {
		switch {
		case f == nil || w.piece < 0 || w.piece >= len(f.replica.pieces) || len(f.parked)+len(f.sending) >= 2*window:
			lacks = append(lacks, w)
		case f.replica.has(w.piece):
			s.put(f, w)
		case m.patient && f.replica.pieces[w.piece].coming:
			f.parked[w.piece] = w.base
		default:
			lacks = append(lacks, w)
		}
	}
	s.refuse(id, lacks)
}

func (s *Store) refuse(id feedID, lacks []wanted) {
	if len(lacks) > 0 {
		s.tell(id.node, message{kind: kindLacks, transfer: id.transfer, pieces: lacks})
	}
}

func (f *feed) key(piece int) stripe.Key {
	return stripe.Key{Flow: f.transfer, Index: int64(piece)}
}

func (s *Store) put(f *feed, w wanted) {
	pieces := f.replica.pieces
	c := stripe.Chunk{Key: f.key(w.piece), Data: pieces[w.piece].memory, Share: f.replica.ID, Behind: int64(len(pieces)-1-w.piece) * pieceSize}
	if f.base.has(w.base) && len(f.base.pieces[w.base].memory) == len(c.Data) {
		c.Base = f.base.pieces[w.base].memory
	}
	f.sending[w.piece], f.used = true, awake.Now()
	s.network.Put(f.node, c)
}

// serveParked passes on pieces that have arrived, and refuses those that will not. It needs s.mu.
func (s *Store) serveParked(r *replica, pieces []int) {
	for f := range r.feeds {
		var lacks []wanted
		for _, piece := range pieces {
			base, parked := f.parked[piece]
			if delete(f.parked, piece); parked && r.has(piece) {
				s.put(f, wanted{piece, base})
			} else if parked {
				lacks = append(lacks, wanted{piece, base})
			}
		}
		s.refuse(f.feedID, lacks)
	}
}

// endFeed takes its memory back from the links. It needs s.mu.
func (s *Store) endFeed(f *feed, tell bool) {
	var lacks []wanted
	for piece := range f.sending {
		s.network.Recall(f.node, f.key(piece))
		lacks = append(lacks, wanted{piece: piece})
	}
	for piece := range f.parked {
		lacks = append(lacks, wanted{piece: piece})
	}
	if delete(s.feeds, f.feedID); f.base != nil {
		f.base.underlies--
	}
	if delete(f.replica.feeds, f); tell {
		s.refuse(f.feedID, lacks)
	}
}

// Sent says that the links are done with a chunk that was put.
func (s *Store) Sent(node string, key stripe.Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f := s.feeds[feedID{node, key.Flow}]; f != nil {
		delete(f.sending, int(key.Index))
		f.used = awake.Now()
	}
}

// Down says that the links to a node have failed, with all that they held.
func (s *Store) Down(node string, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.feeds {
		if f.node == node {
			s.endFeed(f, false)
		}
	}
	for _, src := range s.sources {
		if src.node == node {
			src.tell(event{down: cause})
		}
	}
}
