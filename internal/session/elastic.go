package session

// This file runs the state machine of elastic jobs. It is only ever called under the control lock, so that what it
// decides and what becomes of a step's group happen in one order.

import (
	"math/rand/v2"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/elastic"
	"p2pd/internal/proto"
)

const (
	// watchInterval is how often the jobs are told which members are waiting inside a step.
	watchInterval = 250 * time.Millisecond
	// lastVoteTimeout is several round trips on any path, and short enough not to hold a host's shutdown up.
	lastVoteTimeout = 2 * time.Second
)

// ElasticNetwork is the elastic jobs' way to other nodes.
type ElasticNetwork interface {
	Send(node string, msg []byte)
}

// elasticNetwork is an elastic.Network. The control lock guards it.
type elasticNetwork struct {
	server *Server
	tick   *awake.Timer
}

func (s *Server) newElastic() *elastic.Engine {
	return elastic.New(elastic.Config{
		Node: s.config.Node, Network: &elasticNetwork{server: s}, Random: rand.Uint64, Changed: s.logJob,
	})
}

func (n *elasticNetwork) Send(node string, msg []byte) {
	config := &n.server.config
	config.ElasticNetwork.Send(node, msg)
	n.server.control.FlushLater(controlLink{config.Network, node})
}

func (n *elasticNetwork) Wake(at time.Time) {
	delay := at.Sub(awake.Now())
	if n.tick == nil {
		n.tick = n.server.after(delay, func() { n.server.jobs.Tick(awake.Now()) })
	} else {
		n.tick.Reset(delay)
	}
}

func (s *Server) logJob(job proto.ElasticStatus) {
	details := []any{"job", job.Name, "id", job.ID, "state", job.State, "step", job.Step, "members", len(job.Members)}
	if job.Why != "" {
		details = append(details, "why", job.Why)
	}
	s.config.Log.Info("an elastic job has changed", details...)
}

// ElasticMessage takes what another node's elastic jobs have sent.
func (s *Server) ElasticMessage(node string, msg []byte) error {
	s.control.Lock()
	defer s.control.Unlock()
	return s.jobs.Message(awake.Now(), node, msg)
}

// Jobs describes the elastic jobs that have a member here.
func (s *Server) Jobs() []proto.ElasticStatus {
	s.control.Lock()
	defer s.control.Unlock()
	return s.jobs.Status(awake.Now())
}

// tellJobsOfNodes says which nodes to ask for a job. It needs the control lock.
func (s *Server) tellJobsOfNodes() {
	live, _ := s.config.Cluster.Members()
	var nodes []string
	for _, m := range live {
		nodes = append(nodes, m.Name)
	}
	s.hasMet = len(live) > 1 || s.config.Unmet() == nil
	s.jobs.SetNodes(awake.Now(), nodes, s.hasMet)
}

// watchJobs runs checkJobs soon. It needs the control lock.
func (s *Server) watchJobs() {
	if s.jobWatch == nil {
		s.jobWatch = s.after(watchInterval, s.checkJobs)
	}
}

// checkJobs repeats for as long as there is a member, or a vote to cast for one that has gone.
func (s *Server) checkJobs() {
	s.jobWatch = nil
	if !s.hasMet { // That can change while the members do not.
		s.tellJobsOfNodes()
	}
	hasMembers := false
	for client := range s.sessions {
		for _, m := range client.memberships {
			if m.member != nil {
				hasMembers = true
				m.reportWaits()
			}
		}
	}

	if hasMembers || s.jobs.Needed(awake.Now()) {
		s.watchJobs()
	} else {
		s.noteIfDeserted()
	}
}

// closeJobs first votes the members out that have just lost their sessions. Those that remain may be no majority without them.
func (s *Server) closeJobs() {
	start := awake.Now()
	for s.owesVote() && awake.Since(start) < lastVoteTimeout {
		time.Sleep(drainPoll)
	}
	s.jobs.Close()
}

func (s *Server) owesVote() bool {
	s.control.Lock()
	defer s.control.Unlock()
	if s.groups.Draining() {
		return false
	}
	s.jobs.Tick(awake.Now()) // The timers of a closed server do nothing.
	return s.jobs.Needed(awake.Now())
}

// reportWaits lets the job tell a member that is stuck from those that are waiting for it in a collective.
func (m *membership) reportWaits() {
	for _, rank := range m.session.members {
		if m.member != nil { // Any call may end the membership.
			m.member.Blocked(awake.Now(), rank.claim.Group, rank.longestWait())
		}
	}
}

// longestWait returns the age of the oldest operation, or of the claim while the group forms.
func (m *member) longestWait() time.Duration {
	if !m.formed {
		return time.Since(m.claim.At)
	}
	return m.stream.Age()
}

// abandonGroup fails this client's ranks in the group of a step that is over. It needs the control lock.
func (s *session) abandonGroup(name string, reason elastic.Reason) {
	for _, m := range s.members {
		if m.claim.Group == name {
			m.abandon(reason)
		}
	}
}

// abandonIfOver is for a rank that is claimed or resumed after its step has failed.
func (m *member) abandonIfOver() {
	reason, isOver := m.session.server.jobs.Abandoned(m.claim.Group)
	if isOver {
		m.abandon(reason)
	}
}
