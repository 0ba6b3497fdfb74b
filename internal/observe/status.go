package observe

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"p2pd/internal/observe/advice"
	"p2pd/internal/observe/diagnose"
	"p2pd/internal/proto"
	"p2pd/internal/version"
	"p2pd/link"
	"p2pd/rendezvous"
)

// maxRanksBytes leaves room in one answer for the rest of a status.
const maxRanksBytes = 1280 << 10

// Status describes the node, and the groups, jobs and held-up connections of the whole cluster.
func (o *Observer) Status(ctx context.Context) (proto.StatusResult, error) {
	// The node comes first, so that its links are shown as they were before it asked anyone.
	status, follow := o.LocalStatus()
	var following sync.WaitGroup
	if follow != nil {
		following.Go(func() { status, _ = follow(ctx) }) // It fails only with the context.
	}
	view, age, err := o.throttle.view(ctx)
	following.Wait()
	if err != nil {
		return status, err
	}

	cluster := view.status
	cluster.AgeSeconds = age.Seconds()
	status.Cluster = &cluster
	status.Diagnoses = append(status.Diagnoses, view.diagnoses...)
	status.Holdups = diagnose.MostTelling(append(status.Holdups, view.holdups...))
	return status, ctx.Err()
}

// LocalStatus describes the node, with all its ranks and connections. It never waits.
// If connections are waiting for other nodes, the status lacks them, and follow returns a whole one after asking those nodes.
func (o *Observer) LocalStatus() (status proto.StatusResult, follow func(context.Context) (proto.StatusResult, error)) {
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

// GroupStatus describes the node and its ranks of the groups of one name, and asks those groups' nodes who is waiting for whom.
// The name may also be that of a family, or a description.
func (o *Observer) GroupStatus(ctx context.Context, name string) (proto.StatusResult, error) {
	ranks := o.ranksNamed(name)
	status := o.describe(ranks)

	// A rank here leads to the rest of its group, once that has formed. Otherwise they could be anywhere.
	t := o.newTracer(statusTimeout)
	summaries := map[string]nodeSummary{o.name: {Groups: summarizeGroups(ranks)}}
	leadsNowhere := func(r Rank) bool { return !r.formed() || r.Group != name }
	if len(ranks) == 0 || slices.ContainsFunc(ranks, leadsNowhere) {
		summaries = o.askSummaries(ctx, t, name)
	}
	for _, node := range slices.Sorted(maps.Keys(t.silent)) {
		status.Problems = append(status.Problems, fmt.Sprintf("node %q cannot be asked about the group: %s", node, t.silent[node]))
	}

	groups, unlisted := mergeGroups(summaries)
	chosen := diagnose.Choose(groups, 0)
	chains := t.diagnose(ctx, chosen)
	for _, group := range chosen {
		if chains[group] != nil {
			status.Diagnoses = append(status.Diagnoses, chains[group].Diagnosis)
		}
	}
	if left := unlisted + len(groups) - len(chosen); left > 0 {
		status.Problems = append(status.Problems, fmt.Sprintf("only the groups that have waited longest are shown, and %d more are left out", left))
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
		Elastic:     o.describeJobs(),
		Connections: []proto.ConnectionStatus{},
		Holdups:     []proto.Holdup{},
		Problems:    []string{},
		Diagnoses:   []proto.Diagnosis{},
		Store:       s.Store.Status(),
		Recordings:  o.Recorder.Status(),
		Compression: proto.CompressionStatus{
			Mode:          string(cmp.Or(s.Compression, link.Auto)),
			OriginalBytes: savings.Original,
			SavedBytes:    savings.Saved,
		},
	}
	status.Problems = append(status.Problems, s.Node.Problems()...)
	status.Problems = append(status.Problems, s.Links.Problems()...)
	status.Fetches, status.UnlistedFetches = mostTellingFetches(s.Store.Fetches(), maxFetchesBytes)
	o.addPaths(&status, live)
	addProposedSites(status.Members, live, links)

	o.addRanks(&status, ranks)
	return status
}

// addRanks lists them by name. If not all fit, it keeps those that have waited longest.
func (o *Observer) addRanks(status *proto.StatusResult, ranks []Rank) {
	waits := make([]time.Duration, len(ranks))
	order := make([]int, len(ranks))
	for i, r := range ranks {
		waits[i], order[i] = r.longestWait(), i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(waits[b], waits[a]) })

	room := maxRanksBytes
	for _, i := range order {
		described := o.describeRank(ranks[i])
		room -= encodedSize(described)
		if room < 0 {
			break
		}
		status.Groups = append(status.Groups, described)
	}
	status.UnlistedRanks = len(ranks) - len(status.Groups)
	slices.SortFunc(status.Groups, func(a, b proto.GroupStatus) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Rank, b.Rank))
	})
}

func (o *Observer) describeRank(r Rank) proto.GroupStatus {
	status := proto.GroupStatus{
		Name:          r.Group,
		Rank:          r.Rank,
		Size:          r.Size,
		PID:           r.PID,
		Description:   r.Label.Description,
		Family:        r.Label.Family,
		Role:          r.Label.Role(r.Rank),
		Formed:        r.formed(),
		Nodes:         []string{},
		Waiting:       append([]string{}, r.Waiting()...),
		OldestSeconds: r.longestWait().Seconds(),
	}
	if r.formed() {
		status.Nodes = r.Nodes
		status.Pending, status.Queued = r.Stream.Counts()
		status.Last = lastOperation(r.Stream, o.Tracker.Now())
		if late := r.LateRank(); late != proto.NoRank {
			status.LateRank = &late
		}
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
