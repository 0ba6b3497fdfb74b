package proto

// Summary is the statistics of a recording. Times are in seconds.
type Summary struct {
	Seconds    float64            `json:"seconds"`
	Nodes      []RecordingStatus  `json:"nodes"`
	Operations []OperationSummary `json:"operations"`
	// UnrecordedRanks counts those that take part in the operations, on nodes that were not recorded.
	UnrecordedRanks int `json:"unrecorded_ranks"`
	// Waits starts with the rank that is waited for most, beyond what it waits itself. Straggler is that, if it stands out.
	Waits     []WaitSummary  `json:"waits"`
	Straggler *WaitSummary   `json:"straggler"`
	Queues    []QueueSummary `json:"queues"`
	Links     []LinkSummary  `json:"links"`
	Fetches   []FetchSummary `json:"fetches"`
	// Connections are the ends of NCCL's that did anything.
	Connections []ConnectionSummary `json:"connections"`
	// Spans are those that clients have added, with the longest total first.
	Spans []SpanSummary `json:"spans"`
}

// OperationSummary describes all operations of one kind that ended, each from its submission to its end.
type OperationSummary struct {
	Operation  string  `json:"operation"`
	Count      int     `json:"count"`
	Errors     int     `json:"errors"`
	Unfinished int     `json:"unfinished"`
	Bytes      int64   `json:"bytes"`
	Total      float64 `json:"total"`
	// Queued is the part of Total that came before the first byte moved.
	Queued float64 `json:"queued"`
	Min    float64 `json:"min"`
	Mean   float64 `json:"mean"`
	P50    float64 `json:"p50"`
	P90    float64 `json:"p90"`
	P99    float64 `json:"p99"`
	Max    float64 `json:"max"`
}

// WaitSummary describes a rank that others waited for.
type WaitSummary struct {
	Group string `json:"group"`
	Rank  int    `json:"rank"`
	// Process is set for one that was waited for on NCCL's connections. Then Group is empty.
	Process *Process `json:"process,omitempty"`
	// Node is empty if it was not recorded.
	Node string `json:"node"`
	// Seconds is the longest that any one rank waited for it, and OwnSeconds how long it waited for others.
	Seconds    float64 `json:"seconds"`
	OwnSeconds float64 `json:"own_seconds"`
	Waiters    int     `json:"waiters"`
}

// QueueSummary describes the length of one queue: that of a rank's operations in a Group, of the chunks on the link to
// Peer with a Tag, or with no Tag, of the chunks that wait for any link to Peer.
type QueueSummary struct {
	Node  string `json:"node"`
	Group string `json:"group,omitempty"`
	Rank  int    `json:"rank"`
	Peer  string `json:"peer,omitempty"`
	Tag   int    `json:"tag,omitempty"`
	// HTARank and HTAStream find a rank's queue in the export for HTA. Streams count from 1.
	HTARank   int `json:"hta_rank"`
	HTAStream int `json:"hta_stream,omitempty"`

	// These are over the lengths after each change, as HTA has them.
	Count int     `json:"count"`
	Mean  float64 `json:"mean"`
	Std   float64 `json:"std"`
	Min   float64 `json:"min"`
	P25   float64 `json:"p25"`
	P50   float64 `json:"p50"`
	P75   float64 `json:"p75"`
	Max   float64 `json:"max"`

	TimeWeightedMean float64 `json:"time_weighted_mean"`
	SecondsAtLimit   float64 `json:"seconds_at_limit"`
}

// LinkSummary describes what one link sent.
type LinkSummary struct {
	Node      string `json:"node"`
	Peer      string `json:"peer"`
	Tag       int    `json:"tag"`
	Transport string `json:"transport"`
	Interface string `json:"interface"`
	Chunks    int    `json:"chunks"`
	Resent    int    `json:"resent"`
	Bytes     int64  `json:"bytes"`
	// BusySeconds is for how long it had a chunk on its way.
	BusySeconds float64 `json:"busy_seconds"`
}
