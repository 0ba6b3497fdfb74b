package metrics

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

// Paths is how the node reaches its peers, at a scrape.
type Paths struct {
	// Site is this node's. SitesMisnamed says that the members' names of sites do not tell distant ones apart.
	Site          string
	SitesMisnamed bool
	// Counts has the number of live peers for every kind of path. Peers lists those that get a series of their own.
	Counts   map[string]int
	Peers    []Peer
	Openings []Opening

	// These count what the node does as a relay for others.
	RelayedBytes, RelayRefusals int64
	RelayedConnections          int
}

// Peer is another node, and the path to it.
type Peer struct {
	Name, Path, Site string
	Relays           []string
}

// Opening is a port that would make some path direct.
type Opening struct {
	Node      string
	Port      uint16
	Advertise string
}

var (
	peerCount     = define("peers", "Live peers, by the path that leads to them.", "path")
	peerPath      = define("peer_path", "Always 1, labelled with the path to a peer, its relays and its site.", "peer", "path", "relays", "site")
	portToOpen    = define("port_to_open", "Always 1, labelled with a node's TCP port that would make some path direct.", "node", "port", "advertise")
	siteInfo      = define("site_info", "Always 1, labelled with this node's site.", "site")
	sitesMisnamed = define("sites_misnamed", "1 if nodes are far apart and their names of sites do not say so, and otherwise 0.")

	relayBytes       = define("relay_bytes_total", "Bytes that this node has passed on between other members.")
	relayConnections = define("relay_connections", "Connections between other members that this node is passing on.")
	relayRefusals    = define("relay_refusals_total", "Connections that it was asked to relay, and could not or would not.")
)

func (p Paths) collect(out chan<- prometheus.Metric) {
	for path, count := range p.Counts {
		peerCount.emit(out, float64(count), path)
	}
	for _, peer := range p.Peers {
		peerPath.emit(out, 1, peer.Name, peer.Path, strings.Join(peer.Relays, ","), peer.Site)
	}
	for _, o := range p.Openings {
		portToOpen.emit(out, 1, o.Node, strconv.Itoa(int(o.Port)), o.Advertise)
	}

	relayBytes.emit(out, float64(p.RelayedBytes))
	relayConnections.emit(out, float64(p.RelayedConnections))
	relayRefusals.emit(out, float64(p.RelayRefusals))

	siteInfo.emit(out, 1, p.Site)
	misnamed := 0.0
	if p.SitesMisnamed {
		misnamed = 1
	}
	sitesMisnamed.emit(out, misnamed)
}
