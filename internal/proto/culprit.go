package proto

import (
	"errors"

	"p2pd/internal/wire"
)

// NoRank is the rank of a Culprit that is only a node, or nobody.
const NoRank = -1

// Culprit is the rank or the node that is at fault for a failure. The zero value is nobody.
//
// It is set where the fault is found, and travels beside the failure's text to the client, so that no program has to parse that text.
type Culprit struct {
	// Node is empty if it is not known, as for a rank that never joined.
	Node string

	rankPlusOne int // so that the zero value is not rank 0
}

// AtRank names a rank of the group in which the failure happened, and its node.
func AtRank(rank int, node string) Culprit { return Culprit{node, max(rank, NoRank) + 1} }

// AtNode names a node, and no rank.
func AtNode(node string) Culprit { return Culprit{Node: node} }

// Rank returns the rank, or NoRank.
func (c Culprit) Rank() int { return c.rankPlusOne - 1 }

// IsNobody reports whether it has neither a rank nor a node.
func (c Culprit) IsNobody() bool { return c == Culprit{} }

// Write appends the rank and the node.
func (c Culprit) Write(w wire.Writer) wire.Writer { return w.Int(c.Rank()).Text(c.Node) }

// ReadCulprit undoes Write.
func ReadCulprit(r *wire.Reader) Culprit { return AtRank(r.Int(), Clip(r.Text())) }

// blamer is an error that knows who is at fault.
type blamer interface {
	error
	Culprit() Culprit
}

type blamedError struct {
	error
	culprit Culprit
}

func (e *blamedError) Unwrap() error    { return e.error }
func (e *blamedError) Culprit() Culprit { return e.culprit }

// Blame attaches a culprit to an error, and leaves its text and its code as they are.
func Blame(culprit Culprit, err error) error {
	if err == nil || culprit.IsNobody() {
		return err
	}
	return &blamedError{err, culprit}
}

// CulpritOf returns the outermost culprit in an error's chain, or nobody.
func CulpritOf(err error) Culprit {
	found, ok := errors.AsType[blamer](err)
	if !ok {
		return Culprit{}
	}
	return found.Culprit()
}
