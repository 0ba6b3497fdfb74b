package daemon

import "p2pd/internal/site"

// isNear prefers a link's round trip to gossip, since a group has its links from the moment that it forms.
func (d *Daemon) isNear(node string) bool {
	rtt := d.links.RoundTrip(node)
	if rtt > 0 && site.Near(rtt) {
		return true
	}

	own, other := d.cluster.Vicinity(d.config.Name), d.cluster.Vicinity(node)
	if rtt > 0 {
		// A link may have opened while a host was busy. A shared label is proof of a short round trip.
		return own.Measured() && own.Label == other.Label
	}
	return own.Key() == other.Key()
}
