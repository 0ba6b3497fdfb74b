package client

import (
	"context"
	"errors"

	"p2pd/internal/proto"
)

// Kinds of failure, for errors.Is. An operation that its context ended matches context.Canceled or context.DeadlineExceeded.
var (
	// ErrDaemon means that the daemon cannot be found or reached, or that the connection has ended.
	ErrDaemon = errors.New("daemon unavailable")
	// ErrMismatch means that a receive's tensors do not fit those that were sent, or that ranks disagree on a collective. All get it.
	ErrMismatch = errors.New("mismatch")
	// ErrPeerLost means that the other rank has left or died, or that its node is out of reach.
	ErrPeerLost = errors.New("peer lost")
	// ErrAborted means that the other rank cancelled, timed out or failed after the match.
	ErrAborted = errors.New("aborted by the peer")
	// ErrRefused means that the group would not have this rank.
	ErrRefused = errors.New("refused")
	// ErrLost means that a published version can no longer be had.
	ErrLost = errors.New("version lost")
	// ErrLimit means that a stated limit was reached.
	ErrLimit = errors.New("limit reached")
	// ErrInvalid means that an argument makes no sense.
	ErrInvalid = errors.New("invalid argument")
)

var kinds = map[proto.Code]error{
	proto.Cancelled: context.Canceled, proto.TimedOut: context.DeadlineExceeded, proto.Mismatch: ErrMismatch,
	proto.PeerLost: ErrPeerLost, proto.Aborted: ErrAborted, proto.Refused: ErrRefused, proto.Limit: ErrLimit, proto.Invalid: ErrInvalid,
}

// Error says who is at fault for a failure. Find it with errors.As:
//
//	var failure *client.Error
//	if errors.As(err, &failure) && failure.Rank >= 0 {
//		log.Printf("rank %d on node %q is at fault", failure.Rank, failure.Node)
//	}
type Error struct {
	// Rank is the rank that died, was late, gave up or disagreed, in the group of the operation. It is -1 if there is none.
	Rank int
	// Node is the name of the node at fault, as `p2pd status` shows it. It is empty if there is none, or if it is not known.
	Node string

	err error
}

func (e *Error) Error() string { return e.err.Error() }
func (e *Error) Unwrap() error { return e.err }

// blame attaches a culprit to an error.
func blame(culprit proto.Culprit, err error) error {
	if culprit.IsNobody() {
		return err
	}
	return &Error{culprit.Rank(), culprit.Node, err}
}

// restate makes an error of another kind or text that keeps the culprit of its cause.
func restate(cause, kind error, text string) error {
	restated := &failure{kind, text}
	original, found := errors.AsType[*Error](cause)
	if !found {
		return restated
	}
	return &Error{original.Rank, original.Node, restated}
}

// failure has a message of its own, and matches its kind without repeating it.
type failure struct {
	kind error
	text string
}

func (f *failure) Error() string { return f.text }
func (f *failure) Unwrap() error { return f.kind }

// As makes a failure for which nobody is at fault an [Error] too.
func (f *failure) As(target any) bool {
	wanted, ok := target.(**Error)
	if ok {
		*wanted = &Error{Rank: proto.NoRank, err: f}
	}
	return ok
}

func errorFor(code proto.Code, cause string) error {
	lead := map[proto.Code]string{proto.Cancelled: "cancelled", proto.TimedOut: "timed out"}[code]
	if lead != "" && cause != "" {
		lead += ": "
	}
	return &failure{kinds[code], lead + cause}
}
