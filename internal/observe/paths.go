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
	status.Relay = describeRelay(o.subject.Links.Relaying())
	status.Openings = advice.Openings(self, peers)
	if finding, remedy := advice.Sites(live); finding != "" {
		status.SiteAdvice = "By their round trips, " + finding + ". " + remedy
	}

	status.Peers = []proto.PeerStatus{}
	cutOff := 0
	for _, p := range peers {
		described := proto.PeerStatus{
			Name: p.Name, Path: p.Path(), Expected: p.Expected(self), Relays: append([]string{}, p.Relays...),
			Outbound: textOf(p.Outbound), Inbound: textOf(p.Inbound),
		}
		if p.Tunnel.IsValid() {
			described.Tunnel = p.Tunnel.String()
		}
		if p.NoPath != nil {
			described.NoPath = p.NoPath.Error()
			cutOff++
			problem := fmt.Sprintf("node %q is out of reach: %v", p.Name, p.NoPath)
			// While the verdict is fresh, the node's own problems have it already.
			if cutOff <= maxNoPathProblems && !slices.Contains(status.Problems, problem) {
				status.Problems = append(status.Problems, problem)
			}
		}
		status.Peers = append(status.Peers, described)
	}
}

func describeRelay(relaying link.Relaying) proto.RelayStatus {
	status := proto.RelayStatus{Enabled: relaying.Enabled, Bytes: relaying.Bytes, Pairs: []proto.RelayedPair{}}
	for _, pair := range relaying.Pairs {
		status.Pairs = append(status.Pairs, proto.RelayedPair(pair))
	}
	return status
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
	relaying := o.subject.Links.Relaying()
	paths := metrics.Paths{
		RelayedBytes: relaying.Bytes, RelayedConnections: relaying.Connections, RelayRefusals: relaying.Refused,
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
