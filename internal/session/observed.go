package session

// This is the server as package observe sees it.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"p2pd/internal/collective"
	"p2pd/internal/flow"
	"p2pd/internal/observe"
	"p2pd/internal/transfer"
	"p2pd/metrics"
	"p2pd/rendezvous"
)

// Ranks describes the ranks of all clients.
func (s *Server) Ranks() (ranks []observe.Rank) {
	s.control.Lock()
	defer s.control.Unlock()
	for client := range s.sessions {
		for _, m := range client.members {
			ranks = append(ranks, m.snapshot())
		}
	}
	return ranks
}

// snapshot needs the control lock.
func (m *member) snapshot() observe.Rank {
	r := observe.Rank{
		Group:   m.claim.Group,
		Rank:    m.claim.Rank,
		Size:    m.claim.Size,
		Client:  m.session.number,
		PID:     m.session.pid,
		Label:   m.label,
		Claimed: m.claim.At,
		Waiting: m.waiting,
	}
	if m.formed {
		r.Stream = m.stream
		r.Epoch = m.roster.Epoch
		r.Nodes = m.roster.Nodes
		r.Collectives = m.collectives.Called()
		r.LateRank = m.collectives.LateRank
		r.OwesSince = time.Duration(m.session.owesSince.Load())
	}
	return r
}

func (m *member) waiting() []string {
	server := m.session.server
	server.control.Lock()
	defer server.control.Unlock()
	switch {
	case m.session.members[m.op] != m: // It has left since its snapshot.
		return nil
	case !m.formed:
		return []string{m.awaited()}
	}
	now := server.config.Observer.Tracker.Now()
	return append(m.collectives.Waiting(now), m.messages.Waiting(now)...)
}

// Usage says what the clients take of the node.
func (s *Server) Usage() observe.Usage {
	s.control.Lock()
	defer s.control.Unlock()
	return observe.Usage{
		Clients:        s.clients,
		RefusedClients: s.refused.Load(),
		Memory: []metrics.Memory{
			{Pool: "transfers", Used: int64(s.transfers.Stored()), Limit: transfer.MaxStore},
			{Pool: "collectives", Used: int64(s.collectives.Stored()), Limit: collective.MaxStore},
			{Pool: "spare", Used: s.config.Flows.SpareBytes(), Limit: flow.DefaultLimits.Spare},
		},
	}
}

// SharesJob reports whether another node holds a rank of one of this node's groups, or the other end of a stream.
func (s *Server) SharesJob(node string) bool {
	s.control.Lock()
	defer s.control.Unlock()
	return s.sharesJob(node)
}

// sharesJob needs the control lock.
func (s *Server) sharesJob(node string) bool {
	return s.groups.SharesGroup(node) || s.config.Streams.Reaches(node)
}

// Problems lists a shortage of descriptors, seeds that cannot be joined, and nodes that matter and do not answer.
func (s *Server) Problems() []string {
	s.control.Lock()
	defer s.control.Unlock()
	return s.problems()
}

// problems needs the control lock.
func (s *Server) problems() (problems []string) {
	if err := s.config.Shortage(); err != nil {
		problems = append(problems, err.Error())
	}
	for _, err := range s.config.Cluster.Problems() {
		problems = append(problems, err.Error())
	}

	live, lost := s.config.Cluster.Members()
	lost = slices.DeleteFunc(lost, func(m rendezvous.Member) bool { return !s.sharesJob(m.Name) })
	for _, m := range slices.Concat(live, lost) {
		if err := cmp.Or(s.Restarting(m.Name), s.config.Network.Unreachable(m.Name)); err != nil {
			problems = append(problems, fmt.Sprintf("node %q is %v", m.Name, err))
		}
	}
	return problems
}
