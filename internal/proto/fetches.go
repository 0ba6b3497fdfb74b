package proto

// The states of a FetchStatus, in the order in which a fetch passes through them.
const (
	FetchWaiting   = "waiting"   // for a version to be published, or for the other nodes to say which is the newest
	FetchStarting  = "starting"  // it has its version, and is getting the list of that version's tensors
	FetchComparing = "comparing" // `p2pd fetch` is checking which parts its folder has already
	FetchQueued    = "queued"    // the store has no room until another download of the name has ended
	FetchReceiving = "receiving"
)

// FetchStatus describes the processes on one node that are fetching the same weights. A node downloads a version once for all of them.
type FetchStatus struct {
	Node string `json:"node"`
	// Name is such as "(private 3fa2c1)" if the weights are under a token.
	Name  string `json:"name"`
	State string `json:"state"`
	// Version is 0 while it waits for whichever version comes after NewerThan. That is 0 if any will do.
	Version   int64 `json:"version"`
	NewerThan int64 `json:"newer_than"`
	// PIDs are the processes that wait for it. A download goes on with none if they have given up. 0 is a process whose id the daemon cannot see.
	PIDs []int `json:"pids"`
	// Seconds is how long the first of them has been waiting, or else how long the download has run.
	Seconds float64 `json:"seconds"`

	// The rest is for the state FetchReceiving. Bytes of TotalBytes are on the node.
	// ReusedBytes of those had not changed since a version that the node holds, and did not cross the network.
	Bytes       int64 `json:"bytes"`
	TotalBytes  int64 `json:"total_bytes"`
	ReusedBytes int64 `json:"reused_bytes"`
	// BytesPerSecond is the rate from all sources over the last two seconds. IdleSeconds is for how long there has been no progress.
	BytesPerSecond float64       `json:"bytes_per_second"`
	IdleSeconds    float64       `json:"idle_seconds"`
	Sources        []FetchSource `json:"sources"`
}

// FetchSource is a node from which a fetch takes weights.
type FetchSource struct {
	Node string `json:"node"`
	// Bytes are those of the tensors, before any compression.
	Bytes int64 `json:"bytes"`
	// Awaited says that the node has been asked for more, and has yet to send it.
	Awaited bool `json:"awaited,omitempty"`
}

// FetchSummary describes all that one node fetched under one name during a recording.
type FetchSummary struct {
	Node string `json:"node"`
	Name string `json:"name"`
	// Count is the calls of fetch, of which Errors failed and Unfinished had not ended.
	Count      int `json:"count"`
	Errors     int `json:"errors"`
	Unfinished int `json:"unfinished"`
	// WaitingSeconds is for how long some process was waiting for a version, and ReceivingSeconds for how long a download ran.
	WaitingSeconds   float64 `json:"waiting_seconds"`
	ReceivingSeconds float64 `json:"receiving_seconds"`
	// Bytes came from the Sources, and ReusedBytes from earlier versions on the node.
	Bytes       int64         `json:"bytes"`
	ReusedBytes int64         `json:"reused_bytes"`
	Sources     []FetchSource `json:"sources"`
}
