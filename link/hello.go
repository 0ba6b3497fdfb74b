package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"p2pd/internal/version"
	"p2pd/internal/wire"
)

const (
	// The versions of the link protocol that this build speaks.
	minVersion, maxVersion = 1, 1

	// maxHello has room for long names and dozens of addresses.
	maxHello = 4 << 10

	// maxReason, in characters, leaves the rest of a hello its room.
	maxReason = 400

	// controlTag is the tag of a bundle's control link. Data links have the others:
	// odd when dialled by the node whose name sorts first, and even when dialled by its peer.
	controlTag = 0
)

// verdict is the acceptor's answer.
type verdict uint8

const (
	welcome verdict = iota
	refused         // for the reason given
	unknown         // the bundle that the dialler named is gone, perhaps for the reason given
)

// hello is the first message each way on a link. It alone decides where the link belongs.
type hello struct {
	minVersion, maxVersion int

	node        string
	incarnation uint64
	bundle      uint64 // the speaker's name for its end of the bundle, rising with each new one
	peerNode    string
	peerBundle  uint64 // the listener's, or 0 if the speaker has not learned it

	tag        int
	generation uint64 // of two links with one tag, both ends keep the higher
	plaintext  bool
	addresses  []netip.AddrPort

	verdict verdict
	reason  string

	release string // for `p2pd doctor`; empty if the speaker does not say
}

func (h hello) encode() []byte {
	body := wire.Writer(nil).Int(h.minVersion).Int(h.maxVersion).
		Text(h.node).U64(h.incarnation).U64(h.bundle).Text(h.peerNode).U64(h.peerBundle).
		Int(h.tag).U64(h.generation).Bool(h.plaintext).Addresses(h.addresses).
		U8(uint8(h.verdict)).Text(h.reason).Text(h.release)
	return wire.Writer(nil).Bytes(body)
}

// versionError means that the two ends share no version.
type versionError struct{ min, max int }

func (e versionError) Error() string {
	return fmt.Sprintf("the peer speaks link protocol %d to %d, and this node %d to %d", e.min, e.max, minVersion, maxVersion)
}

func readHello(from io.Reader) (hello, error) {
	var length [4]byte
	if _, err := io.ReadFull(from, length[:]); err != nil {
		return hello{}, err
	}
	size := binary.LittleEndian.Uint32(length[:])
	if size > maxHello {
		return hello{}, fmt.Errorf("hello of %d bytes is above the limit of %d", size, maxHello)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(from, body); err != nil {
		return hello{}, err
	}
	r := wire.NewReader(body)
	h := hello{minVersion: r.Int(), maxVersion: r.Int()}
	if r.Err() == nil && (h.minVersion > maxVersion || h.maxVersion < minVersion) {
		return hello{}, versionError{h.minVersion, h.maxVersion}
	}
	h.node, h.incarnation, h.bundle, h.peerNode, h.peerBundle = r.Text(), r.U64(), r.U64(), r.Text(), r.U64()
	h.tag, h.generation, h.plaintext, h.addresses = r.Int(), r.U64(), r.Bool(), r.Addresses()
	h.verdict, h.reason = verdict(r.U8()), r.Text()
	if r.Err() == nil && (h.node == "" || h.tag < 0) {
		return hello{}, errors.New("hello has no node or no tag")
	}
	err := r.Err()
	h.release = r.Text() // it is optional
	return h, err
}

func writeHello(c conn, h hello) error {
	if _, err := c.Write(h.encode()); err != nil {
		return err
	}
	return c.Flush()
}

// introduce fills in what every hello from this node says. It needs e.mu.
func (e *Endpoint) introduce() hello {
	return hello{
		minVersion: minVersion, maxVersion: maxVersion,
		node: e.config.Node, incarnation: e.config.Incarnation, addresses: e.advertised, release: version.Release,
	}
}
