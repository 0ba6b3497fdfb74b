package transfer

import (
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/trace"
)

// Session is one attached client. An error from its methods means that the client broke the protocol.
type Session struct {
	engine     *Engine
	client     Client
	sends      map[uint64]*send
	recvs      map[uint64]*recv
	regions    *region.Table
	out, in    side
	stored     int
	operations uint64 // how many have been posted
}

// operation is what sends and receives have in common.
type operation struct {
	id     uint64
	rank   *Rank
	peer   int
	tag    int64
	order  uint64
	traced trace.Op
	cost   int
}

// Attach starts a session.
func (e *Engine) Attach(client Client, regions *region.Table) *Session {
	return &Session{engine: e, client: client, regions: regions, sends: map[uint64]*send{}, recvs: map[uint64]*recv{}}
}

// Detach lets go of the last of the client's memory. The session's ranks must have been closed.
func (s *Session) Detach() {
	for _, op := range inOrder(s.recvs) {
		op.finish(proto.Cancelled, "the client has gone")
	}
}

// Copied says that the client has filled or drained a slot.
func (s *Session) Copied(f proto.Copied) {
	if op := s.sends[f.Op]; op != nil {
		op.filled(f.Offset)
	} else if op := s.recvs[f.Op]; op != nil {
		op.drained(f.Offset)
	}
}

// Cancel ends an operation early. It reports true for a send that now waits for the receiver's
// verdict, and has already let go of its memory; Abandon ends that wait.
func (s *Session) Cancel(f proto.Cancel) (waiting bool) {
	if op := s.sends[f.Op]; op != nil {
		return op.cancel(f.Code, f.Reason)
	}
	if op := s.recvs[f.Op]; op != nil {
		op.cancel(f.Code, f.Reason)
	} else {
		// Either it has ended and this will be ignored, or the client was interrupted before it had posted it.
		s.client.Done(proto.Done{Op: f.Op, Code: f.Code})
	}
	return false
}

// admit checks and charges a new operation. If it reports false, the client has been told why.
func (s *Session) admit(op *operation, offerSize int) (bool, error) {
	if s.sends[op.id] != nil || s.recvs[op.id] != nil {
		return false, fmt.Errorf("operation %d is under way already", op.id)
	}
	var code proto.Code
	var reason string
	r, kind := op.rank, op.traced.Operation
	op.traced.ID, op.traced.Peer, op.traced.Tag = op.id, op.peer, op.tag
	r.stream.Submit(&op.traced)
	anySource := kind == trace.Recv && op.peer == proto.AnySource
	switch {
	case !anySource && !r.has(op.peer):
		code, reason = proto.Invalid, fmt.Sprintf("the group has ranks 0 to %d", len(r.nodes)-1)
	case r.gone[op.peer] != "":
		code, reason = proto.PeerLost, r.gone[op.peer]
	case len(s.sends)+len(s.recvs) >= proto.MaxOperations:
		code, reason = proto.Limit, fmt.Sprintf("this client has %d operations in flight, which is the limit", proto.MaxOperations)
	case kind == trace.Send && !s.engine.hasRoomFor(r.nodes[op.peer], offerSize):
		code, reason = proto.Limit, fmt.Sprintf("too many messages are on their way to node %q%s", r.nodes[op.peer], r.reach(op.peer))
	case s.engine.stored+op.cost > MaxStore && s.stored+op.cost > reserve:
		code, reason = proto.Limit, "the daemon's memory for operations in flight is full"
	default:
		s.operations++
		op.order = s.operations
		s.charge(op.cost)
		return true, nil
	}
	op.traced.End(code)
	s.client.Done(proto.Done{Op: op.id, Code: code, Text: reason})
	return false, nil
}

func (s *Session) charge(cost int) { s.stored, s.engine.stored = s.stored+cost, s.engine.stored+cost }

// inOrder lists operations by their number, so that nothing depends on the order of a map.
func inOrder[T any](operations map[uint64]T) []T {
	sorted := make([]T, 0, len(operations))
	for _, id := range slices.Sorted(maps.Keys(operations)) {
		sorted = append(sorted, operations[id])
	}
	return sorted
}
