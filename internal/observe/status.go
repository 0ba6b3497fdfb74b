package observe

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/observe/advice"
	"p2pd/internal/proto"
	"p2pd/internal/version"
	"p2pd/link"
	"p2pd/rendezvous"
)

// Status describes the node, with all its ranks and connections. It never waits.
// If connections are waiting for other nodes, the status lacks them, and follow returns a whole one after asking those nodes.
func (o *Observer) Status() (status proto.StatusResult, follow func(context.Context) (proto.StatusResult, error)) {
	status = o.describe(o.subject.Node.Ranks())
	ends := o.longestWaitsFirst()
	survey := o.surveyConnections(ends, o.subject.Links.Obstacles())
	if len(survey.Unasked()) == 0 {
		o.addConnections(&status, ends, survey)
		return status, nil
	}

	return status, func(ctx context.Context) (proto.StatusResult, error) {
		o.askAwaited(ctx, survey)
		o.addConnections(&status, ends, survey)
		return status, ctx.Err()
	}
}

// GroupStatus describes the node and its ranks of one group, and asks that group's nodes who is waiting for whom.
func (o *Observer) GroupStatus(ctx context.Context, group string) (proto.StatusResult, error) {
	ranks := slices.DeleteFunc(o.subject.Node.Ranks(), func(r Rank) bool { return r.Group != group })
	status := o.describe(ranks)

	diagnoses, silent := o.diagnoseNamed(ctx, group)
	status.Diagnoses = append(status.Diagnoses, diagnoses...)
	for _, node := range slices.Sorted(maps.Keys(silent)) {
		status.Problems = append(status.Problems, fmt.Sprintf("node %q cannot be asked about the group: %s", node, silent[node]))
	}
	return status, ctx.Err()
}

// describe leaves no list nil, since JSON would show that as null.
func (o *Observer) describe(ranks []Rank) proto.StatusResult {
	s := o.subject
	live, lost := s.Cluster.Members()
	links := s.Links.Links()
	savings := s.Links.Savings()
	status := proto.StatusResult{
		Node:        o.name,
		Version:     version.String(),
		Members:     describeMembers(live),
		Lost:        describeMembers(lost),
		Groups:      []proto.GroupStatus{},
		Links:       describeLinks(links),
		Elastic:     describeJobs(s.Node.Jobs()),
		Connections: []proto.ConnectionStatus{},
		Holdups:     []proto.Holdup{},
		Problems:    []string{},
		Diagnoses:   []proto.Diagnosis{},
		Store:       s.Store.Status(),
		Fetches:     s.Store.Fetches(),
		Recordings:  o.Recorder.Status(),
		Compression: proto.CompressionStatus{
			Mode:          string(cmp.Or(s.Compression, link.Auto)),
			OriginalBytes: savings.Original,
			SavedBytes:    savings.Saved,
		},
	}
	status.Problems = append(status.Problems, s.Node.Problems()...)
	status.Problems = append(status.Problems, s.Links.Problems()...)
	o.addPaths(&status, live)
	addProposedSites(status.Members, live, links)

	slices.SortFunc(ranks, func(a, b Rank) int { return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Rank, b.Rank)) })
	for _, r := range ranks {
		status.Groups = append(status.Groups, o.describeRank(r))
	}
	return status
}

func (o *Observer) describeRank(r Rank) proto.GroupStatus {
	status := proto.GroupStatus{
		Name:          r.Group,
		Rank:          r.Rank,
		Size:          r.Size,
		Formed:        r.formed(),
		Nodes:         []string{},
		Waiting:       append([]string{}, r.Waiting()...),
		OldestSeconds: r.longestWait().Seconds(),
	}
	if r.formed() {
		status.Nodes = r.Nodes
		status.Pending, status.Queued = r.Stream.Counts()
		status.Last = lastOperation(r.Stream, o.Tracker.Now())
	}
	return status
}

func describeMembers(members []rendezvous.Member) []proto.Member {
	described := []proto.Member{}
	near := advice.Near(members)
	for _, m := range members {
		member := proto.Member{Name: m.Name, Incarnation: m.Incarnation, Site: m.Site, Near: near[m.Name], Addresses: []string{}, Gossip: []string{}}
		for _, a := range m.Addresses {
			member.Addresses = append(member.Addresses, a.Link().String())
			member.Gossip = append(member.Gossip, a.Gossip().String())
		}
		described = append(described, member)
	}
	return described
}

// describeLinks gives links as status shows them.
func describeLinks(links []link.Info) []proto.LinkStatus {
	described := []proto.LinkStatus{}
	for _, l := range links {
		described = append(described, proto.LinkStatus{
			Peer: l.Peer, Tag: l.Tag, Role: string(l.Role), Transport: string(l.Transport), Interface: l.Interface, Remote: l.Remote.String(),
			Encrypted: l.Encrypted, Stalled: l.Stalled, Congestion: l.Congestion, RTTSeconds: l.RTT.Seconds(),
			Path: string(l.Kind), Relay: l.Relay, State: stateOf(l), Queued: l.Queued, Retransmits: l.Retransmits, ResentChunks: l.ResentChunks,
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
