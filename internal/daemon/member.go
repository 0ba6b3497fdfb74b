package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"p2pd/internal/abridge"
	"p2pd/internal/awake"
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
	// maxCause keeps a client's record of the largest group within one frame.
	maxCause = 200

	leftOrderly = "has left the group"
)

// member joins a client's claim of a rank to its transfers. It is the claim's rendezvous.Holder. Daemon.mu guards it.
type member struct {
	session *session
	op      uint64
	claim   rendezvous.Claim
	claimed *rendezvous.Rank
	record  *proto.GroupRecord // while it is being resumed

	rank   *transfer.Rank   // once placed
	part   *collective.Rank // likewise
	stream *trace.Stream    // likewise
	result proto.JoinResult
	formed bool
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

	var err error
	m.claim = rendezvous.Claim{Group: f.Name, Token: f.Token, Rank: f.Rank, Size: f.Size, Nonce: string(f.Nonce), At: time.Now()}
	m.claimed, err = s.daemon.groups.Claim(awake.Now(), m.claim, m)
	switch {
	case errors.Is(err, rendezvous.ErrConflict):
		m.fail(proto.Refused, err.Error())
	case err != nil:
		m.fail(proto.Invalid, err.Error())
	default:
		s.members[f.Op] = m
	}
	return nil
}

// resume gives a client back a rank that it had with this node's last daemon. If it cannot, the rank's operations say why.
func (s *session) resume(f proto.Resume) error {
	var record proto.GroupRecord
	err := json.Unmarshal([]byte(f.State), &record)
	if err != nil {
		return fmt.Errorf("the record of a group is malformed: %w", err)
	}
	if s.members[f.Group] != nil || len(s.members)+len(s.unresumed) >= maxGroups {
		return fmt.Errorf("group %d is open already, or the client is in %d groups", f.Group, maxGroups)
	}

	remembered := rendezvous.Record{Epoch: record.Epoch, Attempt: record.Attempt, Nodes: record.Nodes}
	for _, gone := range record.Gone {
		if !gone.Cut {
			remembered.Gone = append(remembered.Gone, rendezvous.Departure{Rank: gone.Rank, Cause: gone.Cause, Orderly: gone.Orderly})
		}
	}
	m := &member{session: s, op: f.Group, record: &record, formed: true}
	m.claim = rendezvous.Claim{Group: record.Name, Token: record.Token, Rank: record.Rank, Size: len(record.Nodes), Nonce: string(record.Nonce), At: time.Now()}
	m.claimed, err = s.daemon.groups.Resume(awake.Now(), m.claim, remembered, m)
	m.record = nil
	if err == nil {
		s.members[f.Group] = m
	} else {
		s.unresumed[f.Group] = "the rank could not be taken up after its daemon's restart: " + err.Error()
	}

	if record.Left {
		s.leave(proto.Leave{Group: f.Group})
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

func (m *member) Placed(epoch uint64, nodes []string) rendezvous.DataPath {
	s := m.session
	m.result = proto.JoinResult{Epoch: epoch, Nodes: nodes}
	m.stream = s.daemon.observer.Tracker.Open(trace.Track{Group: m.claim.Group, Epoch: epoch, Rank: m.claim.Rank, Size: len(nodes), Client: s.number})
	s.timeouts.Watch(m.stream)
	m.rank, m.part = s.transfers.Open(m.stream, nodes), s.collectives.Open(m.stream, nodes)
	m.rank.OnCut = func(rank int, cause string) {
		queue(s, proto.Gone{Group: m.op, Departure: proto.Departure{Rank: rank, Cause: cause, Cut: true}})
	}

	if m.record != nil {
		m.rank.Resume(m.record.Peers)
		m.part.Resume(m.record.Ended, m.record.Written)
		for _, gone := range m.record.Gone {
			if gone.Cut {
				m.rank.Cut(gone.Rank, gone.Cause)
			}
		}
	}
	return rendezvous.DataPath{Messages: m.rank, Collectives: groupCollectives{m.part}}
}

// groupCollectives is a rendezvous.Collectives.
type groupCollectives struct{ *collective.Rank }

func (c groupCollectives) Position() rendezvous.Position {
	return rendezvous.Position(c.Rank.Position())
}

func (m *member) Unplaced() { m.closeDataPath("", "") }

func (m *member) closeDataPath(reason, farewell string) {
	m.rank.Close(reason)
	m.part.Close(reason, farewell)
	m.stream.Close()
	m.session.timeouts.Forget(m.stream)
	m.rank, m.part, m.stream = nil, nil, nil
}

func (m *member) Formed(attempt uint64) {
	m.formed = true
	m.result.Attempt = attempt
	m.session.daemon.observer.Count("join", proto.OK, 0)
	m.session.reply(m.op, m.result)
}

func (m *member) Refused(reason string) { m.fail(proto.Refused, reason) }

func (m *member) Gone(d rendezvous.Departure) {
	cause := d.Cause[:min(len(d.Cause), maxCause)]
	queue(m.session, proto.Gone{Group: m.op, Departure: proto.Departure{Rank: d.Rank, Cause: cause, Orderly: d.Orderly}})
}

// noteIn tells the client of a daemon that will restart what it may not simply post again.
func (m *member) noteIn(parting *proto.Parting) {
	switch {
	case !m.formed:
	case !m.claimed.State().AtRest():
		parting.Unfinished = append(parting.Unfinished, int64(m.op))
	case m.rank.HasDoubts():
		parting.Doubtful = append(parting.Doubtful, int64(m.op))
	}
}

func (m *member) fail(code proto.Code, reason string) {
	delete(m.session.members, m.op)
	m.session.daemon.observer.Count("join", code, 0)
	m.session.Done(proto.Done{Op: m.op, Code: code, Text: reason})
}

// leave tells the other ranks the farewell, and this client's own operations the reason.
func (m *member) leave(farewell string, orderly bool, reason string) {
	if m.rank != nil {
		m.closeDataPath(reason, farewell)
	}
	m.claimed.Leave(awake.Now(), farewell, orderly)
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
	d, missing := m.session.daemon, m.claimed.Missing()
	reason := "every rank has claimed its place, but not every node has confirmed"
	switch {
	case len(missing) == 1:
		reason = fmt.Sprintf("rank %d has not joined", missing[0])
	case len(missing) > 1:
		reason = fmt.Sprintf("ranks %s have not joined", abridge.List(missing, maxNamed))
	}
	if len(d.known) <= 1 {
		reason += "; this daemon knows no other node"
	}
	problems := d.reachProblems()
	return strings.Join(append([]string{reason}, problems[:min(len(problems), maxNamed)]...), "; ")
}
