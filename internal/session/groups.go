package session

// This file runs the groups' state machine: it is given the links' events and a clock, and drained before a restart.

import (
	"context"
	"errors"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
	"p2pd/link"
	"p2pd/rendezvous"
)

// drainPoll is how often a draining daemon looks whether it may go.
const drainPoll = 5 * time.Millisecond

var errRestarting = errors.New("the daemon is restarting")

// Network is the groups' way to other nodes. But for Silence, the methods are those of link.Endpoint.
type Network interface {
	Send(node string, msg []byte)
	Flush(node string)
	Watch(node string, on bool)
	Open(node string)
	Incarnation(node string) uint64
	Unreachable(node string) error
	// Silence drops all later messages of groups and flows.
	Silence()
}

// groupNetwork is a rendezvous.Network. The control lock guards it.
type groupNetwork struct {
	Network
	server *Server
	tick   *awake.Timer
}

func (s *Server) newGroups() *rendezvous.Groups {
	c := s.config
	config := rendezvous.GroupsConfig{Node: c.Node, Site: c.Site, Incarnation: c.Incarnation, Grace: c.Grace, RestartWait: c.RestartWait}
	return rendezvous.NewGroups(awake.Now(), config, &groupNetwork{Network: c.Network, server: s})
}

func (n *groupNetwork) Send(node string, msg []byte) {
	n.Network.Send(node, msg)
	n.server.control.FlushLater(controlLink{n.Network, node})
}

// controlLink is a flow.Writer.
type controlLink struct {
	network Network
	node    string
}

func (l controlLink) Flush() { l.network.Flush(l.node) }

func (n *groupNetwork) Wake(at time.Time) {
	delay := at.Sub(awake.Now())
	if n.tick == nil {
		n.tick = n.server.after(delay, func() { n.server.groups.Tick(awake.Now()) })
	} else {
		n.tick.Reset(delay)
	}
}

// Message takes what another node's groups have sent.
func (s *Server) Message(node string, msg []byte) error {
	s.control.Lock()
	defer s.control.Unlock()
	return s.groups.Message(awake.Now(), node, msg)
}

// SetMembers passes on what gossip knows.
func (s *Server) SetMembers(live, lost []rendezvous.Member) {
	s.control.Lock()
	defer s.control.Unlock()
	s.groups.SetMembers(awake.Now(), live, lost)
	s.tellJobsOfNodes()
}

// Down says that messages to and from a node may have been lost. restarted says that it has a new daemon.
func (s *Server) Down(node string, cause error, restarted bool) {
	s.control.Lock()
	defer s.control.Unlock()
	shared := s.groups.SharesGroup(node)
	s.groups.Down(awake.Now(), node, cause, restarted)
	if shared && !s.groups.SharesGroup(node) {
		s.warnings.Warn("lost a node that held ranks", "peer", node, "cause", cause)
	}
	// This comes second: the groups have by now told the collectives which nodes are expected back.
	s.collectives.Down(node, cause)

	noPath, found := errors.AsType[*link.NoPathError](cause)
	if found {
		s.jobs.NoPath(awake.Now(), node, noPath)
	}
}

// Restarting says why a node is being waited for, if it is. It takes no lock.
func (s *Server) Restarting(node string) error { return s.groups.Restarting(node) }

// Drain hands the groups back to the clients, for the next daemon. What no client could give to that gets until ctx ends
// to finish: groups that are about to start, and the streams and votes of processes that have ended. It reports whether all did.
func (s *Server) Drain(ctx context.Context) (finished bool) {
	polls := time.Tick(drainPoll)
	for {
		s.control.Lock()
		finished = s.groups.Drain(awake.Now()) && s.config.Streams.Undelivered() == 0 && !s.jobs.Needed(awake.Now())
		if finished || ctx.Err() != nil {
			s.handBack()
			s.control.Unlock()
			return finished
		}
		s.control.Unlock()

		select {
		case <-polls:
		case <-ctx.Done():
		}
	}
}

// handBack is the last that clients and peers hear. What is left ends as the sessions do, but only here.
func (s *Server) handBack() {
	s.config.Streams.Pause()
	s.groups.Part()
	s.jobs.Close()
	s.config.Network.Silence()
	for client := range s.sessions {
		client.queueLast(proto.Parting{WaitMilliseconds: s.config.RestartWait.Milliseconds()})
	}
	for client := range s.sessions {
		client.interrupt(errRestarting)
	}
}
