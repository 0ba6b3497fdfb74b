package weights

import (
	"fmt"

	"p2pd/internal/stripe"
	"p2pd/internal/wire"
)

// firstTransfer starts a range of transfer numbers between those of packages transfer and collective.
const firstTransfer = 1 << 61

// Owns reports whether a chunk is a piece.
func Owns(key stripe.Key) bool { return key.Flow/firstTransfer == 1 }

type kind uint8

const (
	kindWant  kind = iota + 1 // fetcher: these pieces have memory
	kindLacks                 // source: these will not come
	kindStop                  // fetcher: I expect no more
)

// message is what stores exchange about pieces.
type message struct {
	kind          kind
	transfer      uint64
	version, base uint64
	patient       bool // the fetcher is behind the source in the chain, and so may wait for it
	pieces        []wanted
}

type wanted struct{ piece, base int }

func (m message) encode() []byte {
	w := wire.Writer{}.U8(uint8(m.kind)).U64(m.transfer).U64(m.version).U64(m.base).Bool(m.patient).Int(len(m.pieces))
	for _, p := range m.pieces {
		w = w.Int(p.piece).Int(p.base)
	}
	return w
}

func parseMessage(encoded []byte) (message, error) {
	r := wire.NewReader(encoded)
	m := message{kind: kind(r.U8()), transfer: r.U64(), version: r.U64(), base: r.U64(), patient: r.Bool()}
	for range r.Count(8) {
		m.pieces = append(m.pieces, wanted{r.Int(), r.Int()})
	}
	if r.Err() == nil && (m.kind < kindWant || m.kind > kindStop || !Owns(stripe.Key{Flow: m.transfer})) {
		return m, fmt.Errorf("store message %d for transfer %d is malformed", m.kind, m.transfer)
	}
	return m, r.Err()
}

func (s *Store) tell(node string, m message) { s.network.Send(node, m.encode()) }

// Message takes what another store sent.
func (s *Store) Message(node string, encoded []byte) error {
	m, err := parseMessage(encoded)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch f, src := s.feeds[feedID{node, m.transfer}], s.sources[m.transfer]; {
	case m.kind == kindWant:
		s.heardWant(node, m)
	case m.kind == kindStop && f != nil:
		s.endFeed(f, false)
		s.sweep(f.replica.Key)
	case m.kind == kindLacks && src != nil && src.node == node:
		lacks := []int{}
		for _, w := range m.pieces {
			lacks = append(lacks, w.piece)
		}
		src.tell(event{lacks: lacks})
	}
	return nil
}
