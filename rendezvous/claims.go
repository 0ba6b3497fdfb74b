package rendezvous

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"p2pd/internal/proto"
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

// ErrConflict marks the error of a claim that conflicts with another on this node.
var ErrConflict = errors.New("refused")

type conflictError struct {
	reason  string
	culprit proto.Culprit
}

func (e conflictError) Error() string          { return e.reason }
func (e conflictError) Unwrap() error          { return ErrConflict }
func (e conflictError) Culprit() proto.Culprit { return e.culprit }

// terms are what all the ranks of a group must agree on.
type terms struct {
	size   int
	digest string // of the name and the token
}

// claim is a Claim as other nodes see it.
type claim struct {
	terms
	node   string
	run    uint64 // the node's incarnation
	site   string // the name that the node's daemon was given
	rank   int
	nonce  string
	at     int64
	formed bool // it is in a group, and no longer waits for one
}

func publish(node string, c Claim) claim {
	digest := sha256.Sum256(wire.Writer(nil).Text(c.Group).Text(c.Token))
	return claim{terms: terms{c.Size, string(digest[:])}, node: node, rank: c.Rank, nonce: c.Nonce, at: c.At.UnixNano()}
}

// compare puts first the claim that stays if the two conflict: one that has formed, or else the earlier.
func (c claim) compare(other claim) int {
	switch {
	case c.formed && !other.formed:
		return -1
	case other.formed && !c.formed:
		return 1
	}
	return cmp.Or(cmp.Compare(c.at, other.at), cmp.Compare(c.nonce, other.nonce), cmp.Compare(c.node, other.node), c.rank-other.rank)
}

// objection says why other cannot be in the same group as c, or returns "".
func (c claim) objection(other claim) string {
	switch {
	case c.digest != other.digest:
		return "the token differs from the one that the group's other ranks gave"
	case c.size != other.size:
		return fmt.Sprintf("rank %d on node %q gave its size as %d, not %d", c.rank, c.node, c.size, other.size)
	case c.rank == other.rank:
		return fmt.Sprintf("rank %d is already taken by a running process on node %q", c.rank, c.node)
	}
	return ""
}

// asObjector names c to a claim that it excludes. One with the wrong token learns nothing of the group.
func (c claim) asObjector(other claim) proto.Culprit {
	if c.digest != other.digest {
		return proto.Culprit{}
	}
	return proto.AtRank(c.rank, c.node)
}

// rankSet has a bit for each rank, from the lowest bit of the first byte.
type rankSet []byte

func (s rankSet) has(rank int) bool {
	return rank/8 < len(s) && s[rank/8]&(1<<(rank%8)) != 0
}

func (s *rankSet) set(rank int, on bool) {
	for len(*s) <= rank/8 {
		*s = append(*s, 0)
	}
	if on {
		(*s)[rank/8] |= 1 << (rank % 8)
	} else {
		(*s)[rank/8] &^= 1 << (rank % 8)
	}
}
