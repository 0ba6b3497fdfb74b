package rendezvous

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"p2pd/internal/wire"
)

const (
	// maxGroupSize keeps a roster within one control message.
	maxGroupSize = 1 << 14
	maxGroupName = 1 << 10
	maxNonce     = 16
)

// Claim asks for one rank of a group.
type Claim struct {
	Group string
	// Token, which may be empty, must be the same for all ranks.
	Token      string
	Rank, Size int
	// Nonce is up to 16 random bytes, chosen by the client for this life of the rank.
	Nonce string
	// At decides between claims that conflict: the earlier stays.
	At time.Time
}

func (c Claim) validate() error {
	switch {
	case c.Group == "" || len(c.Group) > maxGroupName:
		return fmt.Errorf("a group's name has 1 to %d bytes", maxGroupName)
	case c.Size < 1 || c.Size > maxGroupSize:
		return fmt.Errorf("a group has 1 to %d ranks, not %d", maxGroupSize, c.Size)
	case c.Rank < 0 || c.Rank >= c.Size:
		return fmt.Errorf("a group of size %d has ranks 0 to %d, not %d", c.Size, c.Size-1, c.Rank)
	case c.Nonce == "" || len(c.Nonce) > maxNonce:
		return fmt.Errorf("a nonce has 1 to %d bytes", maxNonce)
	}
	return nil
}

// claim is a Claim as other nodes see it.
type claim struct {
	node       string
	digest     string // of the token
	rank, size int
	nonce      string
	at         int64
}

func publish(node string, c Claim) claim {
	digest := sha256.Sum256(wire.Writer(nil).Text(c.Group).Text(c.Token))
	return claim{node: node, digest: string(digest[:]), rank: c.Rank, size: c.Size, nonce: c.Nonce, at: c.At.UnixNano()}
}

func (c claim) compare(other claim) int {
	return cmp.Or(cmp.Compare(c.at, other.at), cmp.Compare(c.nonce, other.nonce))
}

// objection says why other cannot be in the same group as c, or returns "".
func (c claim) objection(other claim) string {
	switch {
	case c.digest != other.digest:
		return "the token differs from that of the ranks that are in it already"
	case c.size != other.size:
		return fmt.Sprintf("rank %d on node %q gave its size as %d, not %d", c.rank, c.node, c.size, other.size)
	case c.rank == other.rank:
		return fmt.Sprintf("rank %d is held by a live client on node %q", c.rank, c.node)
	}
	return ""
}

// round names one attempt to form a group. The same nonces give the same epoch, so attempts are numbered too.
type round struct{ epoch, attempt uint64 }

// roster is who holds each rank.
type roster struct {
	round
	nodes, nonces []string
}

func newRoster(claims []claim, attempt uint64) *roster {
	r := &roster{}
	var all wire.Writer
	for _, c := range claims {
		r.nodes, r.nonces, all = append(r.nodes, c.node), append(r.nonces, c.nonce), all.Text(c.nonce)
	}
	digest := sha256.Sum256(all)
	r.round = round{binary.LittleEndian.Uint64(digest[:]), attempt}
	return r
}

func (r *roster) distinctNodes() []string {
	return slices.Compact(slices.Sorted(slices.Values(r.nodes)))
}
