package weights

import (
	"errors"
	"testing"
	"time"

	"github.com/zeebo/xxh3"

	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/stripe"
)

// crossing is a source that says once that it lacks a piece, which then lands just before its memory is taken back.
type crossing struct {
	Network
	store         *Store
	data          []byte
	lent          map[stripe.Key][]byte
	asked, landed bool
}

func (c *crossing) Unreachable(string) error                       { return nil }
func (c *crossing) Expect(_ string, key stripe.Key, memory []byte) { c.lent[key] = memory }

func (c *crossing) Send(node string, encoded []byte) {
	if m, _ := parseMessage(encoded); len(m.pieces) > 0 && !c.asked {
		c.asked, m.kind = true, kindLacks
		_ = c.store.Message(node, m.encode())
	}
}

func (c *crossing) Revoke(_ string, key stripe.Key) {
	if !c.landed {
		c.landed = true
		copy(c.lent[key], c.data)
		c.store.Landed(key)
	}
	delete(c.lent, key)
}

type unreachable struct{ peer.Network }

func (unreachable) Unreachable(string) error { return errors.ErrUnsupported }

func TestAPieceThatLandsAsItIsAskedForAgainLeavesNoMemoryLent(t *testing.T) {
	network := &crossing{data: []byte("piece"), lent: map[stripe.Key][]byte{}}
	s := New(Config{Node: "b", Limit: 1 << 20, Keep: 1, Age: time.Hour, Grace: time.Second}, network, peer.NewExchange(unreachable{}))
	defer s.Close()
	network.store = s
	hash := xxh3.Hash128(network.data).Bytes()
	entries := []proto.Entry{{Name: "w", DType: "uint8", Shape: []int64{5}, Size: 5}}
	l, err := manifest{Parts: []part{{Draft: proto.Draft{Node: "a"}, Entries: entries, Hashes: hash[:]}}}.index()
	if err != nil {
		t.Fatal(err)
	}
	r, err := s.hold(record{ID: 1, Origin: "a"}, nil, l, false, new(allowance))
	if err == nil {
		err = s.complete(t.Context(), r, []int{0})
	}
	if err != nil || len(network.lent) > 0 {
		t.Fatalf("%v; %d pieces are still lent", err, len(network.lent))
	}
}
