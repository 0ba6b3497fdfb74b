package session

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"p2pd/internal/abridge"
	"p2pd/internal/awake"
	"p2pd/internal/collective"
	"p2pd/internal/elastic"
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

// member joins a client's claim of a rank to its transfers. It is the claim's rendezvous.Holder. The control lock guards it.
type member struct {
	session *session
	op      uint64
	claim   rendezvous.Claim
	label   proto.Label
	claimed *rendezvous.Rank
	record  *proto.GroupRecord // while it is being resumed

	dataPath                // once placed
	stream    *trace.Stream // likewise
	roster    proto.Roster
	formed    bool
	lingering *awake.Timer // see leave.go
}

// dataPath is a rank's part in the two engines.
type dataPath struct {
	messages    *transfer.Rank
	collectives *collective.Rank
}

func (s *session) formedPath(group uint64) (dataPath, bool) {
	s.formedMu.Lock()
	defer s.formedMu.Unlock()
	path, formed := s.formed[group]
	return path, formed
}

func (s *session) join(f proto.Join) error {
	s.server.control.Lock()
	defer s.server.control.Unlock()
	if s.members[f.Op] != nil {
		return fmt.Errorf("operation %d is under way already", f.Op)
	}
	s.stopLingering(f.Name)
	m := &member{session: s, op: f.Op}
	if len(s.members) >= maxGroups {
		m.fail(proto.Limit, fmt.Sprintf("this client is in %d groups, which is the limit", maxGroups), proto.Culprit{})
		return nil
	}

	var err error
	m.claim = rendezvous.Claim{Group: f.Name, Token: f.Token, Rank: f.Rank, Size: f.Size, Nonce: string(f.Nonce), At: time.Now()}
	m.claimed, err = s.server.groups.Claim(awake.Now(), m.claim, m)
	switch {
	case errors.Is(err, rendezvous.ErrConflict):
		m.fail(proto.Refused, err.Error(), proto.CulpritOf(err))
	case err != nil:
		m.fail(proto.Invalid, err.Error(), proto.Culprit{})
	default:
		s.members[f.Op] = m
		m.abandonIfOver()
	}
	return nil
}

// resume gives a client back a rank that it had with this node's last daemon. If it cannot, the rank's operations say why.
func (s *session) resume(f proto.Resume) error {
	record := f.GroupRecord
	s.server.control.Lock()
	defer s.server.control.Unlock()
	if s.members[f.Group] != nil || len(s.members)+len(s.unresumed) >= maxGroups {
		return fmt.Errorf("group %d is open already, or the client is in %d groups", f.Group, maxGroups)
	}
	for _, peer := range record.Peers {
		if !peer.Valid() {
			return fmt.Errorf("the ledger of the messages from rank %d is not in order", peer.Rank)
		}
	}

	remembered := rendezvous.Record{Epoch: record.Epoch, Attempt: record.Attempt, Nodes: record.Nodes, Sites: record.Sites}
	for _, gone := range record.Gone {
		remembered.Gone = append(remembered.Gone, rendezvous.Departure{Rank: gone.Rank, Cause: gone.Cause, Orderly: gone.Orderly})
	}
	m := &member{session: s, op: f.Group, record: &record, formed: true}
	m.claim = rendezvous.Claim{Group: record.Name, Token: record.Token, Rank: record.Rank, Size: len(record.Nodes), Nonce: string(record.Nonce), At: time.Now()}
	var err error
	m.claimed, err = s.server.groups.Resume(awake.Now(), m.claim, remembered, m)
	m.record = nil
	if err == nil {
		s.members[f.Group] = m
		m.abandonIfOver()
		m.publish()
	} else {
		s.unresumed[f.Group] = "this rank could not rejoin its group after its daemon restarted: " + err.Error()
	}
	return nil
}

// setLabel ignores a group that is not there, since the client may not have heard yet that its join has failed.
func (s *session) setLabel(f proto.SetLabel) error {
	label := f.Label()
	s.server.control.Lock()
	defer s.server.control.Unlock()
	if m := s.members[f.Group]; m != nil {
		m.label = label
	}
	return nil
}

// cancelJoin reports whether the operation is a join.
func (s *session) cancelJoin(f proto.Cancel) bool {
	s.server.control.Lock()
	defer s.server.control.Unlock()
	m := s.members[f.Op]
	if m != nil && !m.formed {
		reason := m.awaited()
		var culprit proto.Culprit
		missing := m.claimed.Missing()
		if f.Code == proto.TimedOut && len(missing) > 0 {
			culprit = proto.AtRank(missing[0], "")
		}
		m.leave("gave up while the group was forming", false, "")
		m.fail(f.Code, reason, culprit)
	}
	return m != nil
}

func (m *member) Placed(epoch uint64, nodes, sites []string) rendezvous.DataPath {
	s := m.session
	m.roster = proto.Roster{Epoch: epoch, Nodes: nodes, Sites: sites}
	m.stream = s.server.config.Observer.Tracker.Open(trace.Track{Group: m.claim.Group, Epoch: epoch, Rank: m.claim.Rank, Size: len(nodes), Client: s.number})
	s.timeouts.Watch(m.stream)

	if m.record == nil {
		m.messages = s.transfers.Open(m.stream, nodes)
		m.collectives = s.collectives.Open(m.stream, nodes, sites)
	} else {
		m.messages = s.transfers.Resume(m.stream, nodes, m.record.Peers)
		m.collectives = s.collectives.Resume(m.stream, nodes, sites, m.record.Progress)
	}
	return rendezvous.DataPath{Messages: m.messages, Collectives: m.collectives}
}

// publish lets the client's requests find the rank.
func (m *member) publish() {
	m.session.formedMu.Lock()
	defer m.session.formedMu.Unlock()
	m.session.formed[m.op] = m.dataPath
}

func (m *member) unpublish() {
	m.session.formedMu.Lock()
	defer m.session.formedMu.Unlock()
	delete(m.session.formed, m.op)
}

func (m *member) Unplaced() { m.closeDataPath("", "") }

func (m *member) closeDataPath(reason, farewell string) {
	m.unpublish()
	m.messages.Close(reason)
	m.collectives.Close(reason, farewell)
	m.stream.Close()
	m.session.timeouts.Forget(m.stream)
	m.dataPath, m.stream = dataPath{}, nil
}

func (m *member) Formed(attempt uint64) {
	m.formed = true
	m.roster.Attempt = attempt
	m.session.server.config.Observer.Count("join", proto.OK, 0)
	m.publish()
	tell(m.session, proto.Joined{Op: m.op, Roster: m.roster})
}

func (m *member) Refused(reason string) { m.fail(proto.Refused, reason, m.objector()) }

func (m *member) CutOff(reason string) { m.fail(proto.PeerLost, reason, m.objector()) }

func (m *member) objector() proto.Culprit { return proto.AtRank(m.claimed.Objector()) }

func (m *member) Gone(d rendezvous.Departure) {
	cause := d.Cause[:min(len(d.Cause), maxCause)]
	tell(m.session, proto.Gone{Group: m.op, Departure: proto.Departure{Rank: d.Rank, Cause: cause, Orderly: d.Orderly}})
}

func (m *member) fail(code proto.Code, reason string, culprit proto.Culprit) {
	delete(m.session.members, m.op)
	m.session.server.config.Observer.Count("join", code, 0)
	tell(m.session, proto.Done{Op: m.op, Code: code, Text: reason, Culprit: culprit})
}

// leave tells the other ranks the farewell, and this client's own operations the reason.
func (m *member) leave(farewell string, orderly bool, reason string) {
	if m.messages != nil {
		m.closeDataPath(reason, farewell)
	}
	m.claimed.Leave(awake.Now(), farewell, orderly)
	delete(m.session.members, m.op)
}

// abandon fails the join, or else all operations with other ranks, now and later.
func (m *member) abandon(why elastic.Reason) {
	if m.formed {
		m.messages.Fail(why.Text, why.Culprit)
		m.collectives.Fail(why.Text, why.Culprit)
		return
	}
	m.leave("gave up while the group was forming", false, "")
	m.fail(proto.PeerLost, why.Text, why.Culprit)
}

// awaited says why the group has not formed.
func (m *member) awaited() string {
	server, missing := m.session.server, m.claimed.Missing()
	reason := "every rank has joined, but not every node has confirmed that yet"
	switch {
	case len(missing) == 1:
		reason = fmt.Sprintf("rank %d has not joined", missing[0])
	case len(missing) > 1:
		reason = fmt.Sprintf("ranks %s have not joined", abridge.List(missing, maxNamed))
	}
	live, lost := server.config.Cluster.Members()
	if len(live)+len(lost) <= 1 {
		reason += "; this daemon knows no other node"
	}
	problems := server.problems()
	return strings.Join(append([]string{reason}, problems[:min(len(problems), maxNamed)]...), "; ")
}
