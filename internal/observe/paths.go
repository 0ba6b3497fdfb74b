package observe

// This is how the node reaches each peer, where the members are, and what would be faster, for status and for the metrics.

import (
	"fmt"
	"slices"

	"p2pd/internal/observe/advice"
	"p2pd/internal/proto"
	"p2pd/link"
	"p2pd/metrics"
	"p2pd/rendezvous"
)

// maxNoPathProblems keeps a status short, since such peers mostly share their cause.
const maxNoPathProblems = 4

// locate returns this node, and the others with what the links know of each.
func (o *Observer) locate(live []rendezvous.Member) (self advice.Node, peers []advice.Peer) {
	self.Outside = o.subject.Links.Outside()
	for _, m := range live {
		if m.Name == o.name {
			self.Member = m
		} else {
			peers = append(peers, advice.Peer{Member: m, Reach: o.subject.Links.Reach(m.Name)})
		}
	}
	return self, peers
}

func (o *Observer) addPaths(status *proto.StatusResult, live []rendezvous.Member) {
	self, peers := o.locate(live)
	if self.Outside.IsValid() {
		status.Outside = self.Outside.String()
	}
	status.Openings = advice.Openings(self, peers)
	if finding, remedy := advice.Sites(live); finding != "" {
		status.SiteAdvice = "By their round trips, " + finding + ". " + remedy
	}

	status.Peers = []proto.PeerStatus{}
	var problems []string
	for _, p := range peers {
		status.Peers = append(status.Peers, proto.PeerStatus{
			Name: p.Name, Path: p.Path(), Relays: append([]string{}, p.Relays...), Outbound: textOf(p.Outbound), Inbound: textOf(p.Inbound),
		})
		if p.NoPath != nil && len(problems) < maxNoPathProblems {
			problems = append(problems, fmt.Sprintf("node %q is out of reach: %v", p.Name, p.NoPath))
		}
	}
	for _, problem := range problems {
		if !slices.Contains(status.Problems, problem) { // While the verdict is fresh, the sessions give it too.
			status.Problems = append(status.Problems, problem)
		}
	}
}

func textOf(failure *link.DialError) string {
	if failure == nil {
		return ""
	}
	return failure.Error()
}

// measurePaths lists only the peers that have links or are not direct, so that a large, flat cluster has few series.
func (o *Observer) measurePaths(live []rendezvous.Member, links []metrics.Link) metrics.Paths {
	self, peers := o.locate(live)
	near := advice.Near(live)
	siteOf := func(m rendezvous.Member) string { return proto.Member{Site: m.Site, Near: near[m.Name]}.Location() }
	misnamed, _ := advice.Sites(live)
	paths := metrics.Paths{
		Site: siteOf(self.Member), SitesMisnamed: misnamed != "",
		Counts: map[string]int{proto.PathDirect: 0, proto.PathReverse: 0, proto.PathRelayed: 0, proto.PathNone: 0, proto.PathUnknown: 0},
	}

	linked := map[string]bool{}
	for _, l := range links {
		linked[l.Peer] = true
	}
	for _, p := range peers {
		paths.Counts[p.Path()]++
		if linked[p.Name] || p.NeedsPort() || p.Kind == link.Reverse {
			paths.Peers = append(paths.Peers, metrics.Peer{Name: p.Name, Path: p.Path(), Site: siteOf(p.Member), Relays: p.Relays})
		}
	}
	for _, opening := range advice.Openings(self, peers) {
		paths.Openings = append(paths.Openings, metrics.Opening{Node: opening.Node, Port: opening.Port, Advertise: opening.Advertise})
	}
	return paths
}
