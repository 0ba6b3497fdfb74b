package transfer

import (
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/region"
	"p2pd/internal/trace"
)

// Session is one attached client. An error from its methods, or its ranks', means that the client broke the protocol.
// The methods that take a frame belong to the goroutine that owns the client's regions.
type Session struct {
	engine  *Engine
	client  Client
	regions *region.Table

	// owner guards what follows, and the session's ranks.
	owner      *flow.Owner
	sends      map[uint64]*send
	recvs      map[uint64]*recv
	out, in    *flow.Staging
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
	owner := e.flows.NewOwner()
	return &Session{
		engine: e, client: client, regions: regions, owner: owner,
		sends: map[uint64]*send{}, recvs: map[uint64]*recv{}, out: flow.NewStaging(owner), in: flow.NewStaging(owner),
	}
}

// Owner returns the session's lock, so that a burst of requests can cork it.
func (s *Session) Owner() *flow.Owner { return s.owner }

// Detach lets go of the last of the client's memory. The session's ranks must have been closed.
func (s *Session) Detach() {
	s.owner.Lock()
	defer s.owner.Unlock()
	for _, op := range inOrder(s.recvs) {
		op.finish(proto.Cancelled, "the client has gone")
	}
}

// Copied says that the client has filled or drained slots.
func (s *Session) Copied(f proto.Copied) {
	s.owner.Lock()
	defer s.owner.Unlock()
	if op := s.sends[f.Op]; op != nil && op.flow != nil {
		op.flow.Copied(f.Ticket)
	}
	if op := s.recvs[f.Op]; op != nil && op.offer != nil {
		op.offer.flow.Copied(f.Ticket)
	}
}

// Cancel ends an operation early. It reports true for a send that now waits for the receiver's
// verdict, and has already let go of its memory; Abandon ends that wait.
func (s *Session) Cancel(f proto.Cancel) (waiting bool) {
	s.owner.Lock()
	defer s.owner.Unlock()
	if op := s.sends[f.Op]; op != nil {
		return op.cancel(f.Code, f.Reason)
	}
	if op := s.recvs[f.Op]; op != nil {
		op.cancel(f.Code, f.Reason)
		return false
	}
	// Either it has ended and this will be ignored, or the client was interrupted before it had posted it.
	s.tell().Done(proto.Done{Op: f.Op, Code: f.Code})
	return false
}

// tell returns the client, and sees to it that what is queued for it is written.
func (s *Session) tell() Client {
	s.owner.FlushLater(s.client)
	return s.client
}

// admit checks and charges a new operation. If it reports false, the client has been told why.
func (s *Session) admit(op *operation, descriptionSize int) (bool, error) {
	if s.sends[op.id] != nil || s.recvs[op.id] != nil {
		return false, fmt.Errorf("operation %d is under way already", op.id)
	}
	op.traced.ID, op.traced.Peer, op.traced.Tag = op.id, op.peer, op.tag
	op.rank.stream.Submit(&op.traced)

	refusal := s.objection(op, descriptionSize)
	if refusal.Code != proto.OK {
		refusal.Op = op.id
		op.traced.End(refusal.Code)
		s.tell().Done(refusal)
		return false, nil
	}
	s.operations++
	op.order = s.operations
	s.charge(op.cost)
	return true, nil
}

// objection returns the answer to an operation that cannot start, without its number. The code is OK if it can.
func (s *Session) objection(op *operation, descriptionSize int) proto.Done {
	r, sending := op.rank, op.traced.Operation == trace.Send
	anySource := !sending && op.peer == proto.AnySource
	gone := r.gone[op.peer]
	switch {
	case r.closed:
		return proto.Done{Code: proto.Invalid, Text: "the group is closed"}
	case !anySource && !r.has(op.peer):
		return proto.Done{Code: proto.Invalid, Text: fmt.Sprintf("the group has ranks 0 to %d", len(r.nodes)-1)}
	case gone != nil:
		return proto.Done{Code: proto.PeerLost, Text: gone.reason, Culprit: gone.culprit}
	case len(s.sends)+len(s.recvs) >= proto.MaxOperations:
		return proto.Done{Code: proto.Limit, Text: fmt.Sprintf("this client has %d operations in flight, which is the limit", proto.MaxOperations)}
	case sending && !s.engine.hasRoomFor(r.nodes[op.peer], descriptionSize):
		text := fmt.Sprintf("too many messages are on their way to node %q%s", r.nodes[op.peer], r.reach(op.peer))
		return proto.Done{Code: proto.Limit, Text: text, Culprit: r.atRank(op.peer)}
	case s.engine.Stored()+op.cost > MaxStore && s.stored+op.cost > reserve:
		return proto.Done{Code: proto.Limit, Text: "the daemon's memory for operations in flight is full", Culprit: proto.AtNode(r.nodes[r.rank])}
	}
	return proto.Done{}
}

// culpritFor returns who is at fault when the operation ends with a code: the other rank, unless it was this client's own doing.
func (op *operation) culpritFor(code proto.Code) proto.Culprit {
	if code == proto.OK || code == proto.Cancelled || code == proto.Failed {
		return proto.Culprit{}
	}
	return op.rank.atRank(op.peer)
}

func (s *Session) charge(cost int) {
	s.stored += cost
	s.engine.stored.Add(int64(cost))
}

// inOrder lists operations by their number, so that nothing depends on the order of a map.
func inOrder[T any](operations map[uint64]T) []T {
	sorted := make([]T, 0, len(operations))
	for _, id := range slices.Sorted(maps.Keys(operations)) {
		sorted = append(sorted, operations[id])
	}
	return sorted
}
