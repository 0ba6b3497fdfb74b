package fetch

import (
	"maps"
	"slices"
	"time"

	"p2pd/internal/flow"
)

type sourceState uint8

const (
	usable sourceState = iota
	lapsed             // its flow has ended through no fault of its own, so another may be opened
	failed             // it is not asked again in this round
)

// source is a round's end of the flow from one node. The replica's owner guards it.
type source struct {
	round *Round
	node  string
	state sourceState
	in    flow.In

	awaited map[int64]wanted // by chunk
	batch   want             // those of them that the node has yet to be told of
	weight  int64            // of all of them
	measures

	// Since the last call of trouble, it has sent a status, or has sent or refused a piece.
	heard, active         bool
	lastHeard, lastActive time.Time
}

func (r *Round) newSource(node string) *source {
	replica := r.fetch.replica
	s := &source{round: r, node: node, awaited: map[int64]wanted{}}
	if node == replica.node.name || replica.node.store.Unreachable(node) != nil {
		s.state = failed
		return s
	}

	// Until the source has measured the path, this end's guess must do.
	s.setWindow(replica.node.layer.Path().InFlight(node))
	req := request{version: replica.version, base: r.fetch.Base()}
	s.in.Request(replica.owner, s, node, flow.Weights, 0, flow.Encode(replica.owner, req))
	r.opened = append(r.opened, s)
	return s
}

func (s *source) replica() *Replica { return s.round.fetch.replica }

func (s *source) setWindow(bytes int64) {
	limits := s.replica().node.limits
	s.window = min(max(bytes, limits.MinWindow), limits.MaxWindow)
}

// hasRoom starts a batch only once a quarter of the window is free, so that one message covers many pieces.
func (s *source) hasRoom() bool {
	if len(s.batch) == 0 {
		return s.weight <= s.window*3/4
	}
	return s.weight < s.window
}

// expect adds a piece to the batch.
func (s *source) expect(now time.Time, w wanted) {
	if len(s.awaited) == 0 {
		s.lastHeard, s.lastActive = now, now
	}
	s.awaited[s.in.Expected()] = w
	s.batch = append(s.batch, w)
	s.weight += s.replica().weight(w.piece)
	s.round.awaited++

	// A chunk cannot have come early: the source learns only from the batch what it is.
	s.in.Expect(s.replica().Memory(w.piece))
}

func (s *source) sendBatch() {
	s.in.Tell(flow.Encode(s.replica().owner, s.batch))
	s.in.Credit()
	s.batch = s.batch[:0]
}

// take stops waiting for a chunk.
func (s *source) take(chunk int64) wanted {
	w := s.awaited[chunk]
	delete(s.awaited, chunk)
	s.weight -= s.replica().weight(w.piece)
	s.round.awaited--
	s.active = true
	return w
}

// trouble returns why the source should be given up, or nil.
func (s *source) trouble(now time.Time) error {
	if len(s.awaited) == 0 {
		return nil
	}
	if s.heard || s.active {
		s.lastHeard = now
	}
	if s.active {
		s.lastActive = now
	}
	s.heard, s.active = false, false

	if err := s.replica().node.store.Unreachable(s.node); err != nil {
		return err
	}
	if now.Sub(s.lastHeard) > stallLimit || now.Sub(s.lastActive) > waitLimit {
		return errStalled
	}
	return nil
}

func (s *source) fail(cause error) {
	s.round.failure = SourceError(s.node, cause)
	s.close(failed)
}

// close ends the flow, and queues what it owed for other nodes.
func (s *source) close(next sourceState) {
	s.state = next
	s.in.Finish(flow.Outcome{})
	for _, chunk := range slices.Sorted(maps.Keys(s.awaited)) {
		s.round.retry(s.take(chunk).piece)
	}
}

func (s *source) Landed(chunk int64) {
	s.round.landed.Push(arrival{s.take(chunk), s})
	s.round.wake()
}

// Heard takes a status.
func (s *source) Heard(body []byte) error {
	m, err := parseStatus(body)
	if err != nil {
		return err
	}
	s.heard = true
	s.setWindow(m.window)
	s.bandwidthDelay = m.bandwidthDelay
	for _, chunk := range m.lacks {
		if _, isAwaited := s.awaited[chunk]; isAwaited {
			s.in.Revoke(chunk)
			s.round.retry(s.take(chunk).piece)
		}
	}
	s.round.wake()
	return nil
}

// Withdrawn means that the node does not hold the version, or has taken an idle flow for abandoned. Neither is a fault.
func (s *source) Withdrawn(flow.Outcome) {
	if len(s.awaited) == 0 {
		s.close(lapsed)
	} else {
		s.close(failed)
	}
	s.round.wake()
}

func (s *source) Lost(cause error) {
	s.fail(cause)
	s.round.wake()
}

// Demanded needs no answer: a fetcher gives memory before it asks.
func (*source) Demanded() {}
