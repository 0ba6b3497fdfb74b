package stream

import (
	"errors"
	"fmt"
	"math/bits"
	"strconv"
	"strings"

	"p2pd/internal/proto"
	"p2pd/internal/wire"
	"p2pd/rendezvous"
)

// nobodyListens answers a call for an id that no receiver has. Its client may still be on its way back from a restart.
const nobodyListens = proto.Invalid

// id names a stream, and is known only to its two clients and their daemons.
type id [proto.StreamIDSize]byte

// identity describes one end of a stream to the other. A client keeps the identity of its other end as its record.
type identity struct {
	node  string
	rank  int
	label string
	nonce uint64 // a sender's
	size  int64  // of the ring; in a first call, the largest that the sender may have
}

// String names the end in a sentence.
func (p identity) String() string {
	if p.rank < 0 {
		return fmt.Sprintf("a process (%s) on node %q", p.label, p.node)
	}
	return fmt.Sprintf("rank %d (%s) on node %q", p.rank, p.label, p.node)
}

func (p identity) Append(w wire.Writer) wire.Writer {
	return w.Text(p.node).Int(p.rank).Text(p.label).U64(p.nonce).I64(p.size)
}

func readIdentity(r *wire.Reader) (identity, error) {
	p := identity{node: r.Text(), rank: r.Int(), label: printable(r.Text(), proto.MaxLabel), nonce: r.U64(), size: r.I64()}
	isRingSize := p.size >= minRing && p.size <= maxRing && bits.OnesCount64(uint64(p.size)) == 1
	if r.Err() == nil && !isRingSize {
		return p, fmt.Errorf("a stream's ring cannot have %d bytes", p.size)
	}
	return p, r.Err()
}

func parseIdentity(encoded []byte) (identity, error) {
	r := wire.NewReader(encoded)
	return readIdentity(&r)
}

// parseRecord takes the identity that a client has kept.
func parseRecord(encoded []byte) (identity, error) {
	p, err := parseIdentity(encoded)
	if err != nil {
		return p, err
	}
	return p, rendezvous.ValidateName(p.node)
}

// clip copies the start of a text, so that the rest is not kept in memory.
func clip(text string, limit int) string { return strings.Clone(text[:min(len(text), limit)]) }

// printable keeps a client's text from spoiling a terminal, a log or a metric.
func printable(text string, limit int) string {
	text = strings.ToValidUTF8(clip(text, limit), "?")
	return strings.Map(func(r rune) rune {
		if strconv.IsPrint(r) {
			return r
		}
		return '?'
	}, text)
}

// call is the body with which a sender offers a flow.
type call struct {
	id     id
	caller identity
}

func (c call) Append(w wire.Writer) wire.Writer { return c.caller.Append(w.Bytes(c.id[:])) }

func parseCall(encoded []byte) (c call, err error) {
	r := wire.NewReader(encoded)
	c.id, err = parseID(r.Bytes())
	if err != nil {
		return c, err
	}
	c.caller, err = readIdentity(&r)
	return c, err
}

func parseID(encoded []byte) (id, error) {
	if len(encoded) != proto.StreamIDSize {
		return id{}, errors.New("a stream's id has 16 bytes")
	}
	return id(encoded), nil
}
