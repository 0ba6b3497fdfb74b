package proto

// JoinResult is the JSON result of Join.
type JoinResult struct {
	Epoch uint64   `json:"epoch"`
	Nodes []string `json:"nodes"` // by rank
}

// StatusResult is the JSON result of Status.
type StatusResult struct {
	Node    string `json:"node"`
	Version string `json:"version"`
	// Members are the live nodes, this one included. Lost are those that gossip no longer hears from.
	Members []Member `json:"members"`
	Lost    []Member `json:"lost"`
	// Groups are those with a rank on this node.
	Groups []GroupStatus `json:"groups"`
	Links  []LinkStatus  `json:"links"`
	// Problems are for a person to read.
	Problems []string `json:"problems"`
}

// Member is a node of the cluster.
type Member struct {
	Name string `json:"name"`
	// Incarnation is higher for each run of the node. It is text because JSON's numbers are too short.
	Incarnation uint64 `json:"incarnation,string"`
	// Addresses are where it accepts links, and Gossip where it can be joined.
	Addresses []string `json:"addresses"`
	Gossip    []string `json:"gossip"`
}

// GroupStatus describes one rank that is held on this node.
type GroupStatus struct {
	Name   string `json:"name"`
	Rank   int    `json:"rank"`
	Size   int    `json:"size"`
	Formed bool   `json:"formed"`
	// Nodes holds each rank's node, once the group has formed.
	Nodes []string `json:"nodes"`
	// Pending counts unfinished operations. Waiting describes the oldest, or what the group needs in order to form.
	Pending int      `json:"pending"`
	Waiting []string `json:"waiting"`
}

// LinkStatus describes one open link.
type LinkStatus struct {
	Peer string `json:"peer"`
	Tag  int    `json:"tag"`
	// Role is control, out or in. Chunks leave on out links and arrive on in links.
	Role           string  `json:"role"`
	Transport      string  `json:"transport"`
	Interface      string  `json:"interface"`
	Remote         string  `json:"remote"`
	Encrypted      bool    `json:"encrypted"`
	Stalled        bool    `json:"stalled"`
	Congestion     string  `json:"congestion"`
	RTTSeconds     float64 `json:"rtt_seconds"`
	SentBytes      int64   `json:"sent_bytes"`
	SentChunks     int64   `json:"sent_chunks"`
	ReceivedBytes  int64   `json:"received_bytes"`
	ReceivedChunks int64   `json:"received_chunks"`
}

// BenchResult is the JSON result of Bench.
type BenchResult struct {
	Bytes   int64   `json:"bytes"`
	Seconds float64 `json:"seconds"`
	// Links are the outgoing links to the node, with what each sent during the run.
	Links []LinkStatus `json:"links"`
}
