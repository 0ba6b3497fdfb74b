package daemon

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"p2pd/internal/abridge"
	"p2pd/internal/collective"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/internal/transfer"
	"p2pd/rendezvous"
)

const (
	// maxGroups bounds the ranks that one client holds.
	maxGroups = 4096
	// maxNamed is how many ranks or nodes an error lists.
	maxNamed = 16

	leftOrderly = "has left the group"
)

// member joins a client's claim of a rank to its transfers. It is the claim's rendezvous.Holder.
type member struct {
	session *session
	op      uint64
	claim   rendezvous.Claim
	seat    *rendezvous.Seat
	rank    *transfer.Rank   // once placed
	part    *collective.Rank // likewise
	stream  *trace.Stream    // likewise
	result  proto.JoinResult
	party   *party // once placed
	formed  bool
}

func (s *session) join(f proto.Join) error {
	if s.members[f.Op] != nil {
		return fmt.Errorf("operation %d is under way already", f.Op)
	}
	m := &member{session: s, op: f.Op}
	if len(s.members) >= maxGroups {
		m.fail(proto.Limit, fmt.Sprintf("this client is in %d groups, which is the limit", maxGroups))
		return nil
	}
	m.claim = rendezvous.Claim{Group: f.Name, Token: f.Token, Rank: f.Rank, Size: f.Size, Nonce: string(f.Nonce), At: time.Now()}
	var err error
	switch m.seat, err = s.daemon.groups.Claim(m.claim, m); {
	case errors.Is(err, rendezvous.ErrConflict):
		m.fail(proto.Refused, err.Error())
	case err != nil:
		m.fail(proto.Invalid, err.Error())
	default:
		s.members[f.Op] = m
	}
	return nil
}

func (s *session) leave(f proto.Leave) {
	delete(s.unresumed, f.Group)
	if m := s.members[f.Group]; m != nil {
		m.leave(leftOrderly, true, "the group was closed")
	}
	queue(s, proto.Gone{Group: f.Group, Departure: proto.Departure{Rank: proto.OwnRank}})
}

func (s *session) abstain(f proto.Abstain) error {
	if m := s.members[f.Group]; m != nil && m.formed {
		return m.part.Abstain(f)
	}
	return nil
}

func (m *member) Placed(epoch uint64, nodes []string) {
	s := m.session
	if old := s.daemon.parties[epoch]; old != nil && len(old.members) == 0 && !m.formed {
		delete(s.daemon.parties, epoch) // clients that use their nonces again get the same epoch
	}
	m.stream = s.daemon.observer.Tracker.Open(trace.Track{Group: m.claim.Group, Epoch: epoch, Rank: m.claim.Rank, Size: len(nodes), Client: s.number})
	s.timeouts.Watch(m.stream)
	m.rank, m.part = s.transfers.Open(m.stream, nodes), s.collectives.Open(m.stream, nodes)
	m.result, m.party = proto.JoinResult{Epoch: epoch, Nodes: nodes}, s.daemon.partyOf(epoch, nodes)
	m.party.members[m.claim.Rank] = m
	m.rank.OnCut = func(rank int, cause string) {
		queue(s, proto.Gone{Group: m.op, Departure: proto.Departure{Rank: rank, Cause: cause, Cut: true}})
	}
}

func (m *member) Unplaced() {
	m.rank.Close("")
	m.part.Close("", "")
	m.stream.Close()
	m.session.timeouts.Forget(m.stream)
	m.party.leave(m, proto.Departure{Rank: m.claim.Rank})
	m.rank, m.part, m.stream, m.party = nil, nil, nil, nil
}

func (m *member) Formed() {
	m.formed, m.result.Attempt = true, m.seat.Attempt()
	m.session.daemon.observer.Count("join", proto.OK, 0)
	m.session.reply(m.op, m.result)
	for _, gone := range m.party.gone {
		queue(m.session, proto.Gone{Group: m.op, Departure: gone})
	}
}

func (m *member) Refused(reason string) { m.fail(proto.Refused, reason) }

func (m *member) Gone(rank int, cause string, orderly bool) {
	m.rank.Gone(rank, cause, orderly)
	m.part.Gone(rank, cause)
	m.party.noteGone(proto.Departure{Rank: rank, Cause: cause, Orderly: orderly})
	m.party.settle()
	queue(m.session, proto.Gone{Group: m.op, Departure: m.party.gone[rank]})
}

func (m *member) fail(code proto.Code, reason string) {
	delete(m.session.members, m.op)
	m.session.daemon.observer.Count("join", code, 0)
	m.session.Done(proto.Done{Op: m.op, Code: code, Text: reason})
}

// leave tells the other ranks the farewell, and this client's own operations the reason.
func (m *member) leave(farewell string, orderly bool, reason string) {
	if m.rank != nil {
		m.rank.Close(reason)
		m.part.Close(reason, farewell)
		m.stream.Close()
		m.session.timeouts.Forget(m.stream)
		defer m.party.leave(m, proto.Departure{Rank: m.claim.Rank, Cause: farewell, Orderly: orderly})
	}
	m.seat.Leave(farewell, orderly)
	delete(m.session.members, m.op)
}

func (m *member) cancelJoin(code proto.Code) {
	if !m.formed {
		reason := m.awaited()
		m.leave("gave up while the group was forming", false, "")
		m.fail(code, reason)
	}
}

// awaited says why the group has not formed.
func (m *member) awaited() string {
	d, missing := m.session.daemon, m.seat.Missing()
	reason := "every rank has claimed its place, but not every node has confirmed"
	switch {
	case len(missing) == 1:
		reason = fmt.Sprintf("rank %d has not joined", missing[0])
	case len(missing) > 1:
		reason = fmt.Sprintf("ranks %s have not joined", abridge.List(missing, maxNamed))
	}
	if len(d.askable) == 1 {
		reason += "; this daemon knows no other node"
	}
	problems := d.reachProblems()
	return strings.Join(append([]string{reason}, problems[:min(len(problems), maxNamed)]...), "; ")
}
