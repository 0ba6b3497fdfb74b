package transfer

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"p2pd/chunk"
	"p2pd/internal/proto"
)

// Session is one attached client. An error from its methods means that the client broke the protocol.
type Session struct {
	engine       *Engine
	client       Client
	sends        map[uint64]*send
	recvs        map[uint64]*recv
	regions      map[uint64]*region
	out, in      side
	stored       int
	spareRegions int
	operations   uint64 // how many have been posted
}

type region struct {
	memory []byte
	users  int
}

// operation is what sends and receives have in common.
type operation struct {
	id     uint64
	rank   *Rank
	peer   int
	tag    int64
	order  uint64
	posted time.Time
	cost   int
}

// Attach starts a session that may have so many regions of tensors mapped at once.
func (e *Engine) Attach(client Client, regions int) *Session {
	return &Session{engine: e, client: client, spareRegions: regions, sends: map[uint64]*send{}, recvs: map[uint64]*recv{}, regions: map[uint64]*region{}}
}

// Map lends the session some of its client's memory.
func (s *Session) Map(f proto.Map, memory []byte) error {
	side := map[proto.Use]*side{proto.UseSendStaging: &s.out, proto.UseRecvStaging: &s.in}[f.Use]
	switch {
	case s.regions[f.Region] != nil:
		return fmt.Errorf("region %d is mapped already", f.Region)
	case f.Use == proto.UseTensors && s.spareRegions == 0:
		return errors.New("it has mapped more regions than it was allowed")
	case f.Use == proto.UseTensors:
		s.spareRegions--
		s.regions[f.Region] = &region{memory: memory}
		return nil
	case side == nil || side.staging != nil || len(memory) < chunk.MaxSize || len(memory) > maxStaging:
		return fmt.Errorf("each direction takes one staging region of %d to %d bytes", chunk.MaxSize, maxStaging)
	}
	side.staging = newStaging(memory)
	s.regions[f.Region] = &region{memory: memory, users: 1}
	return nil
}

// Back names the file of the send staging that has been mapped, so that links can send from it. It must stay open until Detach.
func (s *Session) Back(file *os.File) { s.out.staging.file = file }

// Unmap returns a region's memory, which nothing will touch again.
func (s *Session) Unmap(f proto.Unmap) ([]byte, error) {
	r := s.regions[f.Region]
	if r == nil || r.users > 0 {
		return nil, fmt.Errorf("region %d is unknown or in use", f.Region)
	}
	delete(s.regions, f.Region)
	s.spareRegions++
	return r.memory, nil
}

// Detach returns the memory of all regions. The session's ranks must have been closed.
func (s *Session) Detach() [][]byte {
	for _, op := range inOrder(s.recvs) {
		op.finish(proto.Cancelled, "the client has gone")
	}
	var memories [][]byte
	for _, r := range s.regions {
		memories = append(memories, r.memory)
	}
	clear(s.regions)
	return memories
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
func (s *Session) Cancel(f proto.Cancel) (waiting bool, err error) {
	if !slices.Contains([]proto.Code{proto.Cancelled, proto.TimedOut, proto.Mismatch, proto.Failed}, f.Code) {
		return false, fmt.Errorf("%d is not a reason to cancel", f.Code)
	}
	if op := s.sends[f.Op]; op != nil {
		return op.cancel(f.Code, clip(f.Reason)), nil
	}
	if op := s.recvs[f.Op]; op != nil {
		op.cancel(f.Code, clip(f.Reason))
	} else {
		// Either it has ended and this will be ignored, or the client was interrupted before it had posted it.
		s.client.Done(proto.Done{Op: f.Op, Code: f.Code})
	}
	return false, nil
}

// admit checks and charges a new operation. If it reports false, the client has been told why.
func (s *Session) admit(op *operation, kind string, offerSize int) (bool, error) {
	if s.sends[op.id] != nil || s.recvs[op.id] != nil {
		return false, fmt.Errorf("operation %d is under way already", op.id)
	}
	var code proto.Code
	var reason string
	r := op.rank
	anySource := kind == "recv" && op.peer == proto.AnySource
	switch {
	case !anySource && !r.has(op.peer):
		code, reason = proto.Invalid, fmt.Sprintf("the group has ranks 0 to %d", len(r.nodes)-1)
	case r.gone[op.peer] != "":
		code, reason = proto.PeerLost, r.gone[op.peer]
	case len(s.sends)+len(s.recvs) >= maxOperations:
		code, reason = proto.Limit, fmt.Sprintf("this client has %d operations in flight, which is the limit", maxOperations)
	case kind == "send" && !s.engine.hasRoomFor(r.nodes[op.peer], offerSize):
		code, reason = proto.Limit, fmt.Sprintf("too many messages are on their way to node %q%s", r.nodes[op.peer], r.reach(op.peer))
	case s.engine.stored+op.cost > maxStore && s.stored+op.cost > reserve:
		code, reason = proto.Limit, "the daemon's memory for operations in flight is full"
	default:
		s.operations++
		op.order = s.operations
		s.charge(op.cost)
		return true, nil
	}
	s.engine.ended(kind, code, 0)
	s.client.Done(proto.Done{Op: op.id, Code: code, Text: reason})
	return false, nil
}

func (s *Session) charge(cost int) { s.stored, s.engine.stored = s.stored+cost, s.engine.stored+cost }

// locate finds the bytes that a client placed in shared or staged memory.
func (s *Session) locate(place proto.Place, size int64, side *side) (buffer, error) {
	switch r := s.regions[place.Region]; {
	case place.Where == proto.Staged && side.staging != nil:
		return buffer{staged: true}, nil
	case place.Where != proto.Shared:
		return buffer{}, errors.New("the payload is neither in a region nor in staging that has been mapped")
	case r == nil || place.Offset < 0 || size > int64(len(r.memory))-place.Offset:
		return buffer{}, fmt.Errorf("%d bytes at offset %d are outside region %d", size, place.Offset, place.Region)
	default:
		return buffer{memory: r.memory[place.Offset:][:size], region: r}, nil
	}
}

// inOrder lists operations by their number, so that nothing depends on the order of a map.
func inOrder[T any](operations map[uint64]T) []T {
	sorted := make([]T, 0, len(operations))
	for _, id := range slices.Sorted(maps.Keys(operations)) {
		sorted = append(sorted, operations[id])
	}
	return sorted
}
