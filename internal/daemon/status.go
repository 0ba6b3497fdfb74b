package daemon

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/proto"
	"p2pd/internal/version"
	"p2pd/internal/wire"
	"p2pd/link"
	"p2pd/rendezvous"
)

// status asks other nodes only about a named group.
func (s *session) status(r *wire.Reader, f proto.Status) error {
	status := s.daemon.status(f.Group)
	return s.locked(r, func() error {
		if f.Group == "" {
			s.reply(f.Op, status)
			return nil
		}
		s.inquire(f.Op, func(ctx context.Context) (any, error) {
			diagnoses, silent := s.daemon.diagnoseNamed(ctx, f.Group)
			status.Diagnoses = append(status.Diagnoses, diagnoses...)
			for _, node := range slices.Sorted(maps.Keys(silent)) {
				status.Problems = append(status.Problems, fmt.Sprintf("node %q cannot be asked about the group: %s", node, silent[node]))
			}
			return status, nil
		})
		return nil
	})
}

// status describes the daemon, with only the named group unless that is empty.
func (d *Daemon) status(group string) proto.StatusResult {
	live, lost := d.cluster.Members()
	status := proto.StatusResult{
		Node: d.config.Name, Version: version.String(), Members: describeMembers(live), Lost: describeMembers(lost),
		Groups: []proto.GroupStatus{}, Links: describeLinks(d.links.Links()), Problems: []string{}, Diagnoses: []proto.Diagnosis{},
	}
	status.Problems, status.Store = append(status.Problems, d.links.Problems()...), d.store.Status()
	savings := d.links.Savings()
	status.Compression = proto.CompressionStatus{Mode: string(cmp.Or(d.config.Compress, link.Auto)), OriginalBytes: savings.Original, SavedBytes: savings.Saved}
	d.mu.Lock()
	defer d.unlock()
	status.Problems = append(d.reachProblems(), status.Problems...)
	status.Recordings = d.describeRecordings()
	for s := range d.sessions {
		for _, m := range s.members {
			if group == "" || m.claim.Group == group {
				status.Groups = append(status.Groups, m.describe())
			}
		}
	}
	slices.SortFunc(status.Groups, func(a, b proto.GroupStatus) int { return cmp.Or(cmp.Compare(a.Name, b.Name), a.Rank-b.Rank) })
	return status
}

// reachProblems lists a shortage of descriptors, seeds that cannot be joined, and nodes that matter and do not answer. It needs d.mu.
func (d *Daemon) reachProblems() []string {
	problems := []string{}
	if err := d.shortage(); err != nil {
		problems = append(problems, err.Error())
	}
	for _, err := range d.cluster.Problems() {
		problems = append(problems, err.Error())
	}
	live, lost := d.cluster.Members()
	for _, m := range append(live, slices.DeleteFunc(lost, func(m rendezvous.Member) bool { return !d.groups.Watches(m.Name) })...) {
		if err := cmp.Or(d.restarting(m.Name), d.links.Unreachable(m.Name)); err != nil {
			problems = append(problems, fmt.Sprintf("node %q is %v", m.Name, err))
		}
	}
	return problems
}

func (m *member) describe() proto.GroupStatus {
	status := proto.GroupStatus{Name: m.claim.Group, Rank: m.claim.Rank, Size: m.claim.Size, Formed: m.formed, Nodes: []string{}, Waiting: []string{}}
	if status.OldestSeconds = m.waited().Seconds(); !m.formed {
		status.Waiting = append(status.Waiting, m.awaited())
		return status
	}
	now := m.session.daemon.tracker.Now()
	status.Nodes, status.Last = m.result.Nodes, m.last(now)
	status.Pending, status.Queued = m.stream.Counts()
	status.Waiting = append(append(status.Waiting, m.part.Waiting(now)...), m.rank.Waiting(now)...)
	return status
}

func describeMembers(members []rendezvous.Member) []proto.Member {
	described := []proto.Member{}
	for _, m := range members {
		member := proto.Member{Name: m.Name, Incarnation: m.Incarnation, Addresses: []string{}, Gossip: []string{}}
		for _, a := range m.Addresses {
			member.Addresses, member.Gossip = append(member.Addresses, a.Link().String()), append(member.Gossip, a.Gossip().String())
		}
		described = append(described, member)
	}
	return described
}

func describeLinks(links []link.Info) []proto.LinkStatus {
	described := []proto.LinkStatus{}
	for _, l := range links {
		described = append(described, proto.LinkStatus{
			Peer: l.Peer, Tag: l.Tag, Role: string(l.Role), Transport: string(l.Transport), Interface: l.Interface, Remote: l.Remote.String(),
			Encrypted: l.Encrypted, Stalled: l.Stalled, Congestion: l.Congestion, RTTSeconds: l.RTT.Seconds(),
			State: stateOf(l), Queued: l.Queued, Retransmits: l.Retransmits, ResentChunks: l.ResentChunks,
			SentBytes: l.SentBytes, SentChunks: l.SentChunks, ReceivedBytes: l.ReceivedBytes, ReceivedChunks: l.ReceivedChunks, SavedBytes: l.SavedBytes,
		})
	}
	return described
}

func stateOf(l link.Info) string {
	switch {
	case l.Stalled:
		return "stalled"
	case l.Closing:
		return "closing"
	}
	return "up"
}
