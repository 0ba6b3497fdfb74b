package daemon

import (
	"net/netip"
	"slices"

	"p2pd/rendezvous"
)

// members is the nodes that the parts have been told of, live or lost, by name.
type members map[string]rendezvous.Member

func (d *Daemon) followMembers(known members) {
	for {
		select {
		case <-d.stopping:
			return
		case <-d.cluster.Changed():
			known = d.learnMembers(known)
		}
	}
}

// learnMembers passes what gossip knows to the other parts. Lost nodes stay reachable: gossip may have lost a node that links have not.
func (d *Daemon) learnMembers(before members) members {
	live, lost := d.cluster.Members()
	if len(live)+len(lost) > 1 {
		if err := d.socket.notePeers(); err != nil {
			d.config.Log.Warn("after a restart, this node may answer for the store before it has met the others", "cause", err)
		}
	}

	d.updateNote(live)

	known := members{}
	for i, m := range slices.Concat(live, lost) {
		known[m.Name] = m
		if m.Name == d.config.Name {
			d.links.Advertise(linkAddresses(m))
			continue
		}

		old, seen := before[m.Name]
		if !seen || !slices.Equal(old.Addresses, m.Addresses) {
			d.links.SetPeer(m.Name, linkAddresses(m))
		}
		if !slices.Equal(old.Anchors, m.Anchors) {
			d.links.SetAnchors(m.Name, m.Anchors)
		}
		isLive := i < len(live)
		d.links.SetRelay(m.Name, !m.NoRelay, isLive)
	}
	for name := range before {
		if _, still := known[name]; !still {
			d.links.Forget(name)
			d.flows.Forget(name)
		}
	}
	d.sessions.SetMembers(live, lost)
	d.store.MembersChanged()
	d.wakeSurvey()
	return known
}

func linkAddresses(m rendezvous.Member) (addresses []netip.AddrPort) {
	for _, a := range m.Addresses {
		addresses = append(addresses, a.Link())
	}
	return addresses
}
