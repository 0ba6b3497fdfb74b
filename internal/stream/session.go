package stream

import (
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/ring"
	"p2pd/internal/shm"
)

const (
	// MaxClientEnds bounds those of one client.
	MaxClientEnds = 4096

	// A ring holds twice what its path carries in a round trip at assumedRate, in bytes a second, and nearRing at least.
	// NCCL spreads its traffic over two streams or more.
	assumedRate = 250e6
	nearRing    = 4 << 20
	maxRing     = 64 << 20

	// A ring takes at most one part in ringParts of what is left of its client's ringBudget, but has minRing regardless.
	ringBudget = 1 << 30
	ringParts  = 16
	minRing    = 1 << 20
)

// Client is told of its streams. Its methods only queue frames.
type Client interface {
	flow.Writer
	Met(proto.Met)
	StreamEnded(proto.Done)
}

// Session is one client's ends. An error from its methods means that the client broke the protocol.
type Session struct {
	engine *Engine
	client Client
	number uint64

	// The engine's lock guards these.
	ends      map[uint64]*end // by operation
	ringBytes int64
}

// Attach begins the session of the client with that number.
func (e *Engine) Attach(client Client, number uint64) *Session {
	return &Session{engine: e, client: client, number: number, ends: map[uint64]*end{}}
}

// Open begins an end, or takes one up from an earlier daemon.
func (s *Session) Open(f proto.OpenStream) error {
	n, err := s.newEnd(f)
	if err != nil {
		return err
	}
	n.owner.Lock()
	defer n.owner.Unlock()

	entered, refusal := s.enter(n)
	if entered {
		n.report()
		n.role.begin()
	} else if refusal != nil {
		n.state = over
		n.tellEnd(refusal.Code, refusal.Text)
		n.report()
	}
	return nil
}

func (s *Session) newEnd(f proto.OpenStream) (*end, error) {
	if s.find(f.Op) != nil {
		return nil, fmt.Errorf("stream %d is open already", f.Op)
	}
	streamID, err := parseID(f.ID)
	if err != nil {
		return nil, err
	}
	n := &end{
		engine: s.engine, session: s, owner: s.engine.config.Flows.NewOwner(), op: f.Op, id: streamID,
		self: identity{rank: f.Rank, label: printable(f.Label, proto.MaxLabel), nonce: f.Nonce}, client: s.client, state: Connecting,
	}
	if f.Sends {
		n.role = &sender{end: n, prefix: clip(f.Node, proto.NodePrefix)}
	} else {
		n.role = &receiver{end: n}
	}

	if len(f.Record) > 0 {
		n.met, n.state = true, Reconnecting
		n.peer, err = parseRecord(f.Record)
	}
	return n, err
}

// enter puts an end on the books, or says why it cannot. After a pause it does neither: the client will ask the next daemon.
func (s *Session) enter(n *end) (entered bool, refusal *proto.Error) {
	e := s.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	r, receives := n.role.(*receiver)
	switch {
	case e.paused:
		return false, nil
	case len(s.ends) >= MaxClientEnds:
		return false, &proto.Error{Code: proto.Limit, Text: fmt.Sprintf("this client has %d streams, which is the limit", MaxClientEnds)}
	case len(e.ends) >= MaxEnds:
		return false, &proto.Error{Code: proto.Limit, Text: fmt.Sprintf("the daemon has %d streams, which is its limit", MaxEnds)}
	case receives && e.receivers[n.id] != nil:
		return false, &proto.Error{Code: proto.Refused, Text: "another receiver has that stream's id"}
	}

	e.last++
	n.number = e.last
	e.ends[n], s.ends[n.op] = true, n
	if receives {
		e.receivers[n.id] = r
	}
	s.charge(n, n.peer.size)
	return true, nil
}

// leave takes an end off the books. It may be repeated.
func (s *Session) leave(n *end) {
	e := s.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if s.ends[n.op] == n {
		delete(s.ends, n.op)
	}
	s.charge(n, 0)
}

// charge sets what an end counts for in its client's budget. It needs the engine's lock.
func (s *Session) charge(n *end, ringSize int64) {
	s.ringBytes += ringSize - n.charged
	n.charged = ringSize
}

// reserve returns the size of an end's ring: the largest that the budget allows, up to most. Both are powers of two.
func (s *Session) reserve(n *end, most int64) int64 {
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	share := max((ringBudget-s.ringBytes)/ringParts, minRing)
	s.charge(n, min(most, 1<<(bits.Len64(uint64(share))-1)))
	return n.charged
}

// agree replaces a sender's reservation with the size that its receiver has chosen. That may be more, if it answered a call
// from before a restart, and cannot change, since the receiver's ring has been made.
func (s *Session) agree(n *end, size int64) {
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	s.charge(n, size)
}

// ringFor returns the size that suits a path.
func ringFor(roundTrip time.Duration) int64 {
	inFlight := min(max(2*assumedRate*roundTrip.Seconds(), nearRing), maxRing)
	return 1 << bits.Len64(uint64(inFlight)-1)
}

func (s *Session) find(op uint64) *end {
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	return s.ends[op]
}

// with runs act under an end's lock, and reports false if there is none. A client's frame may cross the news that its end is over.
func (s *Session) with(op uint64, act func(*end)) bool {
	n := s.find(op)
	if n != nil {
		n.locked(func() { act(n) })
	}
	return n != nil
}

// AttachRing gives an end its ring. It calls adopt to map so many bytes, unless the end is over.
// That must call spoil at a hole, from a goroutine that holds no lock.
func (s *Session) AttachRing(op uint64, adopt func(size int64, spoil func()) (*shm.Mapping, error)) (err error) {
	s.with(op, func(n *end) {
		if !n.met || n.mapping != nil {
			err = fmt.Errorf("stream %d has asked for no ring", op)
			return
		}
		spoil := func() { n.locked(func() { n.Broken(shm.ErrHole) }) }
		n.mapping, err = adopt(ring.StreamHeaderSize+n.peer.size, spoil)
		if err == nil {
			n.ring = ring.NewStream(n.mapping.Memory)
			n.report()
			n.role.start()
		}
	})
	return err
}

// Look acts on what the client has written or read.
func (s *Session) Look(f proto.Look) (err error) {
	s.with(f.Op, func(n *end) {
		if n.mapping != nil {
			err = n.mapping.Check()
		}
		if err == nil {
			n.role.look()
		}
	})
	return err
}

// Close ends a stream in good order.
func (s *Session) Close(f proto.CloseStream) error {
	s.with(f.Op, func(n *end) { n.role.close(closedOrderly) })
	return nil
}

// Cancel is answered at once. It is a close, unless the client has failed. It reports whether the operation is a stream.
func (s *Session) Cancel(f proto.Cancel) bool {
	return s.with(f.Op, func(n *end) {
		n.tellEnd(f.Code, n.cancelText())
		if f.Code == proto.Mismatch || f.Code == proto.Failed {
			n.abort("has failed: " + f.Reason)
		} else {
			n.role.close(closedOrderly)
		}
	})
}

// Detach closes the ends of a client that has gone. The farewell completes a sentence about it.
// If it may not be trusted, or the daemon is stopping, its senders deliver nothing more.
func (s *Session) Detach(farewell string, deliver bool) {
	s.engine.mu.Lock()
	ends := slices.SortedFunc(maps.Values(s.ends), byNumber)
	s.engine.mu.Unlock()

	for _, n := range ends {
		n.locked(func() {
			n.client = nil
			if deliver {
				n.role.close(farewell)
			} else {
				n.abort(farewell)
			}
		})
	}
}
