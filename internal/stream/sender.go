package stream

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/link"
)

// A sender that is not answered calls again, after twice as long each time.
const (
	firstRetry   = 5 * time.Millisecond
	longestRetry = 200 * time.Millisecond
)

// sender is the end that calls.
type sender struct {
	*end
	prefix string // of the name of the receiver's node
	flow   *flow.StreamSender

	calls    int
	retry    timer
	backoff  time.Duration
	declined bool   // The receiver's daemon is up and does not know the id, so the wait has been cut to the grace.
	farewell string // It is set once the client has closed.

	// These are for the state HalfClosed.
	arrived      int64
	peerFarewell string
}

func (s *sender) begin() {
	s.flow = new(flow.StreamSender)
	if s.met {
		s.self.size = s.peer.size
	} else {
		s.peer.node = printable(s.prefix, proto.NodePrefix)
		s.self.size = s.session.reserve(s.end, maxRing)
	}
	s.trouble = "its daemon does not answer"
	s.giveUpAfter(s.engine.longestWait())
	s.call()
}

func (s *sender) call() {
	node, known := s.nextNode()
	if !known {
		s.decline("this daemon knows no such node: join the two daemons into one cluster")
		return
	}
	config := s.engine.config
	s.peer.node = node
	config.Network.Open(node)
	s.flow = new(flow.StreamSender)
	s.flow.Offer(s.owner, s, node, config.Chunks, flow.Encode(s.owner, call{s.id, s.self}))
	// This comes last. Links that fail from here on tell the flow, and any that failed before would have forgotten it.
	s.engine.watch(s.end, node)
}

// nextNode takes turns, should several long names begin alike. Only the right node knows the id.
func (s *sender) nextNode() (node string, known bool) {
	if s.met {
		return s.peer.node, true
	}
	isOther := func(name string) bool { return name[:min(len(name), proto.NodePrefix)] != s.prefix }
	nodes := slices.DeleteFunc(s.engine.config.Network.Nodes(), isOther)
	if len(nodes) == 0 {
		return "", false
	}
	s.calls++
	return nodes[s.calls%len(nodes)], true
}

// decline follows a call that only time can help: gossip may bring the node, or the receiver may return to its daemon.
func (s *sender) decline(trouble string) {
	s.trouble = trouble
	if !s.declined {
		s.declined = true
		s.giveUpAfter(s.engine.config.Grace)
	}
	s.reconnect()
}

func (s *sender) reconnect() {
	s.backoff = min(max(2*s.backoff, firstRetry), longestRetry)
	s.after(&s.retry, s.backoff, s.call)
}

func (s *sender) isCalling() bool { return s.state == Connecting || s.state == Reconnecting }

// Accepted implements flow.StreamSenderEvents, as do Paused, Lost, Ended and Finished.
func (s *sender) Accepted(body []byte) error {
	peer, err := parseIdentity(body)
	if err != nil {
		return err
	}
	if s.met && peer.size != s.peer.size {
		s.fail(fmt.Sprintf("%s has a ring of %d bytes, and its sender one of %d", s.peer, peer.size, s.peer.size))
		return nil
	}

	s.linked()
	s.declined, s.backoff = false, 0
	if !s.met {
		peer.node, s.self.size = s.peer.node, peer.size
		s.session.agree(s.end, peer.size)
		s.meet(peer)
	}
	s.start()
	return nil
}

func (s *sender) Paused(wait time.Duration) {
	s.declined = false
	s.end.Paused(wait)
}

// Lost leaves a call to its deadline, since the other daemon may be away for longer than links wait. With no path at all, waiting cannot help.
func (s *sender) Lost(cause error) {
	if !s.isCalling() {
		s.end.Lost(cause)
		return
	}
	if _, noPath := errors.AsType[*link.NoPathError](cause); noPath && !s.met {
		s.fail(fmt.Sprintf("%s cannot be reached: %v", s.peerName(), cause))
		return
	}
	if s.declined {
		s.declined = false
		s.giveUpAfter(s.engine.longestWait())
	}
	s.trouble = cause.Error()
	s.reconnect()
}

func (s *sender) Ended(arrived int64, reason string) {
	s.state, s.arrived, s.peerFarewell = HalfClosed, arrived, reason
	s.deadline.cancel()
	if !s.met {
		s.finish(proto.PeerLost, s.peerName()+" "+s.peerFarewell)
		return
	}
	s.settle()
}

// settle fails a half-closed stream if its client has written more than the receiver got, and completes it once the client closes.
func (s *sender) settle() {
	if s.mapping == nil {
		return // Only the ring can tell, and start comes back here with it.
	}
	written, err := s.ring.Mark(s.arrived + 1)
	switch {
	case err != nil:
		s.Broken(err)
	case written > s.arrived:
		s.finish(proto.PeerLost, s.peerName()+" "+s.peerFarewell)
	case s.farewell != "":
		s.finish(proto.OK, "")
	default:
		// A client that waits at a full ring needs room, since only its next write can show that it has more to send.
		err = s.ring.Publish(written)
		if err != nil {
			s.Broken(err)
		}
	}
}

func (s *sender) Finished(outcome flow.Outcome) {
	switch {
	case outcome.Code == nobodyListens && s.isCalling():
		s.decline("its daemon is up, but the process has closed the stream or ended")
	case outcome.Code == proto.OK:
		s.finish(proto.OK, "")
	default:
		s.finish(outcome.Code, s.peerName()+" "+outcome.Reason)
	}
}

func (s *sender) start() {
	if s.state == HalfClosed {
		s.settle()
		return
	}
	if s.mapping == nil || !s.flow.CanStart() {
		return
	}
	s.state = Connected
	s.flow.Start(s.ring)
	if s.farewell != "" {
		s.flow.End(s.farewell)
	}
}

func (s *sender) look() {
	if s.state == HalfClosed {
		s.settle()
	} else {
		s.flow.Look()
	}
}

func (s *sender) close(farewell string) {
	s.farewell = cmp.Or(s.farewell, farewell)
	switch {
	case s.mapping == nil:
		s.abort(farewell)
	case s.state == HalfClosed:
		s.settle()
	default:
		s.flow.End(s.farewell)
	}
}

func (s *sender) pause(wait time.Duration)   { s.flow.Pause(wait) }
func (s *sender) abortFlow(why flow.Outcome) { s.flow.Abort(why) }

func (s *sender) closeFlow() {
	s.retry.cancel()
	s.flow.Close()
}
