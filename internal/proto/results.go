package proto

import (
	"fmt"
	"time"
)

// StatusResult is the JSON result of Status.
type StatusResult struct {
	Node    string `json:"node"`
	Version string `json:"version"`
	// Members are the live nodes, this one included. Lost are those that gossip no longer hears from.
	Members []Member `json:"members"`
	Lost    []Member `json:"lost"`
	// Peers says how each other live node is reached, and Outside is the outer address of this node's NAT, if it has one.
	Peers   []PeerStatus `json:"peers"`
	Outside string       `json:"outside"`
	// Openings and SiteAdvice are what would make the paths faster.
	Openings   []Opening `json:"openings"`
	SiteAdvice string    `json:"site_advice"`
	// Relay is what this node passes on for others.
	Relay RelayStatus `json:"relay"`
	// Cluster has the groups and jobs of all nodes. It is nil in a local status, and in that of one group.
	Cluster *ClusterStatus `json:"cluster"`
	// Groups has this node's ranks. Of very many, those that have waited least are only counted.
	Groups        []GroupStatus `json:"groups"`
	UnlistedRanks int           `json:"unlisted_ranks"`
	Links         []LinkStatus  `json:"links"`
	// Elastic has the elastic jobs with a member on this node.
	Elastic []ElasticStatus `json:"elastic"`
	// Connections are NCCL's that have an end on this node. Of very many, those that have waited least are only counted.
	Connections         []ConnectionStatus `json:"connections"`
	UnlistedConnections int                `json:"unlisted_connections"`
	// Holdups are where their waits lead, and unless the status is local, those of other nodes' connections too.
	Holdups []Holdup `json:"holdups"`
	// Diagnoses has an entry for each group of the name that was asked about, on whatever nodes it is.
	// With no name, it has a few of the groups that have waited longest.
	Diagnoses []Diagnosis `json:"diagnoses"`
	// Recordings are those that this node holds.
	Recordings []RecordingStatus `json:"recordings"`
	// Compression covers all that this node has sent.
	Compression CompressionStatus `json:"compression"`
	// Store is the memory that published versions take on this node.
	Store StoreStatus `json:"store"`
	// Fetches are the weights that this node's processes are waiting for. Of very many, some are only counted.
	Fetches         []FetchStatus `json:"fetches"`
	UnlistedFetches int           `json:"unlisted_fetches"`
	// Problems are for a person to read.
	Problems []string `json:"problems"`
}

// CompressionStatus has the daemon's --compress, the bytes that have gone through the codec, and how many of them that spared the wire.
type CompressionStatus struct {
	Mode          string `json:"mode"`
	OriginalBytes int64  `json:"original_bytes"`
	SavedBytes    int64  `json:"saved_bytes"`
}

// Member is a node of the cluster.
type Member struct {
	Name string `json:"name"`
	// Incarnation is higher for each run of the node. It is text because JSON's numbers are too short.
	Incarnation uint64 `json:"incarnation,string"`
	// Addresses are where it accepts links, and Gossip where it can be joined.
	Addresses []string `json:"addresses"`
	Gossip    []string `json:"gossip"`
	// Site is its --site. If some nodes are far apart, Near names the first of those that measure a short round trip to this one.
	Site string `json:"site"`
	Near string `json:"near"`
	// ProposedSite is the name that the advice on sites has for it, if there is any. Measuring says that it is too early to tell.
	ProposedSite string `json:"proposed_site"`
	Measuring    bool   `json:"measuring"`
}

// Location is the member's site as it is shown: by name, or else as measured. It is empty if nothing sets the member apart.
func (m Member) Location() string {
	if m.Site == "" && m.Near != "" {
		return "near " + m.Near
	}
	return m.Site
}

// GroupStatus describes one rank that is held on this node.
type GroupStatus struct {
	Name   string `json:"name"`
	Rank   int    `json:"rank"`
	Size   int    `json:"size"`
	Formed bool   `json:"formed"`
	// PID is 0 if the daemon cannot see the process. The next three are from the rank's Label.
	PID         int    `json:"pid"`
	Description string `json:"description"`
	Family      string `json:"family"`
	Role        string `json:"role"`
	// Nodes holds each rank's node, once the group has formed.
	Nodes []string `json:"nodes"`
	// Pending counts unfinished operations. Waiting describes the oldest, or what the group needs in order to form.
	Pending int      `json:"pending"`
	Waiting []string `json:"waiting"`
	// Queued counts those that have not started, and OldestSeconds is the age of the oldest that has not ended.
	// That leaves out the receives of a rank that is on standby.
	Queued        int     `json:"queued"`
	OldestSeconds float64 `json:"oldest_seconds"`
	// LateRank is a rank that has not called this rank's oldest collective in flight, if there is one.
	LateRank *int             `json:"late_rank"`
	Last     *OperationStatus `json:"last"`
}

// OperationStatus describes the operation that a rank submitted last.
type OperationStatus struct {
	Operation string `json:"operation"`
	// Number counts the group's collectives, or the messages between two ranks. A receive has none until it is matched.
	Number uint64 `json:"number"`
	// Peer is the other rank of a send or a receive, and otherwise -1.
	Peer int `json:"peer"`
	// State is queued, running, ok, or the cause of a failure. AgeSeconds counts from its end, or from its submission if it has not ended.
	State      string  `json:"state"`
	AgeSeconds float64 `json:"age_seconds"`
}

func (o *OperationStatus) String() string {
	if o == nil {
		return "none"
	}
	text := o.Operation
	if o.Number > 0 {
		text += fmt.Sprint(" #", o.Number)
	}
	if way := map[string]string{"send": "to", "recv": "from"}[o.Operation]; way != "" && o.Peer >= 0 {
		text += fmt.Sprintf(" %s rank %d", way, o.Peer)
	}
	age := time.Duration(o.AgeSeconds * float64(time.Second)).Round(100 * time.Millisecond)
	switch o.State {
	case "queued", "running":
		return fmt.Sprintf("%s, %s for %v", text, o.State, age)
	case "ok":
		return fmt.Sprintf("%s, done %v ago", text, age)
	}
	return fmt.Sprintf("%s, failed (%s) %v ago", text, o.State, age)
}

// Diagnosis is what all the ranks of a group are doing.
type Diagnosis struct {
	Name        string       `json:"name"`
	Description string       `json:"description"`
	Ranks       []RankStatus `json:"ranks"`
	// Roots are the ranks that others wait for and that wait for nobody, or else those that wait for each other.
	Roots []int `json:"roots"`
	// Cause tells the chain of waits. It is empty if no rank is waiting for another.
	Cause string `json:"cause"`
}

// RankStatus is one rank in a Diagnosis.
type RankStatus struct {
	Rank int    `json:"rank"`
	Role string `json:"role"`
	Node string `json:"node"`
	PID  int    `json:"pid"`
	// State is idle, busy, waiting, blocked by the network, frozen, unreachable or gone; or while the group forms, joining or missing.
	State   string           `json:"state"`
	Pending int              `json:"pending"`
	Queued  int              `json:"queued"`
	Last    *OperationStatus `json:"last"`
	// WaitsFor lists up to 16 ranks.
	WaitsFor []int `json:"waits_for"`
}

// LinkStatus describes one open link.
type LinkStatus struct {
	Peer string `json:"peer"`
	Tag  int    `json:"tag"`
	// Role is control, out or in. Chunks leave on out links and arrive on in links.
	Role       string  `json:"role"`
	Transport  string  `json:"transport"`
	Interface  string  `json:"interface"`
	Remote     string  `json:"remote"`
	Encrypted  bool    `json:"encrypted"`
	Stalled    bool    `json:"stalled"`
	Congestion string  `json:"congestion"`
	RTTSeconds float64 `json:"rtt_seconds"`
	// Path is direct, reverse or relayed, and Relay the member that passes a relayed link on.
	Path  string `json:"path"`
	Relay string `json:"relay"`
	// State is up, stalled or closing.
	State string `json:"state"`
	// Queued counts the chunks that an out link has not begun, and on a control link, those that wait for any link to its peer.
	Queued         int   `json:"queued"`
	Retransmits    int64 `json:"retransmits"`
	ResentChunks   int64 `json:"resent_chunks"`
	SentBytes      int64 `json:"sent_bytes"`
	SentChunks     int64 `json:"sent_chunks"`
	ReceivedBytes  int64 `json:"received_bytes"`
	ReceivedChunks int64 `json:"received_chunks"`
	// SavedBytes is how many more than SentBytes it would have sent without compression.
	SavedBytes int64 `json:"saved_bytes"`
}

// BenchResult is the JSON result of Bench.
type BenchResult struct {
	Bytes   int64   `json:"bytes"`
	Seconds float64 `json:"seconds"`
	// Links are the outgoing links to the node, with what each sent during the run.
	Links []LinkStatus `json:"links"`
}
