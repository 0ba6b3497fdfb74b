package observe

import (
	"p2pd/internal/proto"
	"p2pd/internal/site"
	"p2pd/link"
	"p2pd/rendezvous"
)

// addProposedSites gives each of the members, which are those of live, what a job needs to propose names in its own log.
func addProposedSites(members []proto.Member, live []rendezvous.Member, links []link.Info) {
	proposed := map[string]string{}
	if proposal := site.Propose(rendezvous.Locations(live)); proposal != nil {
		for _, s := range proposal.Sites {
			for _, node := range s.Nodes {
				proposed[node] = s.Name
			}
		}
	}

	// A link says sooner than gossip that a node is near, so a job in one site waits for no measurement.
	near := map[string]bool{}
	for _, l := range links {
		if l.RTT > 0 && site.Near(l.RTT) {
			near[l.Peer] = true
		}
	}

	for i, m := range live {
		members[i].ProposedSite = proposed[m.Name]
		members[i].Measuring = len(live) > 1 && !m.Vicinity.Measured() && !near[m.Name]
	}
}
