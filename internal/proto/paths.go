package proto

// The paths by which a node reaches a peer.
const (
	PathDirect  = "direct"  // it dials the peer
	PathReverse = "reverse" // it asks the peer to dial back
	PathRelayed = "relayed" // other members pass the bytes on
	PathNone    = "none"    // the peer runs, and none of these works
	PathUnknown = "unknown" // it has had no reason to try, or the peer does not answer
)

// PeerStatus says how this node reaches another.
type PeerStatus struct {
	Name string `json:"name"`
	Path string `json:"path"`
	// Expected is the likely path while it is unknown because it has not been tried.
	Expected string `json:"expected"`
	// Relays are the members through which it is relayed.
	Relays []string `json:"relays"`
	// Tunnel is the address on this host through which a direct path goes, if it does.
	Tunnel string `json:"tunnel"`
	// Outbound is why this node cannot dial the peer, and Inbound why the peer cannot dial this node, if the last try failed.
	Outbound string `json:"outbound"`
	Inbound  string `json:"inbound"`
	// NoPath is the error of operations with the peer, if its path is none.
	NoPath string `json:"no_path"`
}

// Opening is a port that would make some path direct.
type Opening struct {
	// Port is the TCP port of Node that others must get to.
	Node string `json:"node"`
	Port uint16 `json:"port"`
	// Advertise is that node's --advertise. HOST and PORT stand for what only the operator knows.
	Advertise string `json:"advertise"`
	Text      string `json:"text"`
}

// RelayStatus is what this node passes on between other members.
type RelayStatus struct {
	Enabled bool `json:"enabled"`
	// Bytes counts from the daemon's start.
	Bytes int64         `json:"bytes"`
	Pairs []RelayedPair `json:"pairs"`
}

// RelayedPair is the open connections that one member has made to another through this node, and their bytes in both directions.
type RelayedPair struct {
	From        string `json:"from"`
	To          string `json:"to"`
	Connections int    `json:"connections"`
	Bytes       int64  `json:"bytes"`
}
