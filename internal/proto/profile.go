package proto

import "p2pd/internal/wire"

// Profile carries a ProfileRequest as JSON. The result is a ProfileResult.
type Profile struct {
	Op      uint64
	Request string
}

func (f Profile) Append(to []byte) []byte {
	return finish(to, begin(to, KindProfile).U64(f.Op).Text(f.Request))
}

func (f *Profile) Parse(r *wire.Reader) { *f = Profile{r.U64(), r.Text()} }

// The actions of a ProfileRequest.
const (
	ProfileStart   = "start"
	ProfileJoin    = "join" // finds a recording by its SharedAs, and gives this connection an ID for it
	ProfilePause   = "pause"
	ProfileResume  = "resume"
	ProfileStop    = "stop"
	ProfileStatus  = "status"
	ProfileDiscard = "discard"
	ProfileExport  = "export"  // gives the first page of the results
	ProfileNext    = "next"    // gives another
	ProfileAbandon = "abandon" // gives the rest up
	ProfileRelease = "release" // forgets what the last export with Drain held
)

// The formats of an export.
const (
	FormatPerfetto = "perfetto"
	FormatHTA      = "hta"
	FormatSummary  = "summary"
)

// ProfileRequest acts on a recording. Each action uses some of the fields.
type ProfileRequest struct {
	Action string `json:"action"`
	// A recording that is started with a Name is its user's, and outlives the connection. Any other is known by its ID.
	Name  string   `json:"name,omitempty"`
	ID    uint64   `json:"id,omitempty"`
	Nodes []string `json:"nodes,omitempty"`
	// SharedAs, in a start, lets any client on any node that knows it join the recording. It is never shown.
	SharedAs string `json:"shared_as,omitempty"`

	All            bool    `json:"all,omitempty"`
	BufferBytes    int64   `json:"buffer_bytes,omitempty"`
	Seconds        float64 `json:"seconds,omitempty"`
	OperationsOnly bool    `json:"operations_only,omitempty"`

	Format     string `json:"format,omitempty"`
	QueueLimit int    `json:"queue_limit,omitempty"`
	Drain      bool   `json:"drain,omitempty"`
}

// ProfileResult answers a ProfileRequest.
type ProfileResult struct {
	// ID is that of the recording that was started, or of the export that has more pages.
	ID    uint64            `json:"id,omitempty"`
	Nodes []RecordingStatus `json:"nodes,omitempty"`
	// Data continues File. An export's last page has neither, nor an ID.
	File string `json:"file,omitempty"`
	Data []byte `json:"data,omitempty"`
}

// The states of a recording on one node.
const (
	Recording = "recording"
	Paused    = "paused"
	Stopped   = "stopped"
	Missing   = "missing"
)

// RecordingStatus describes a recording on one node.
type RecordingStatus struct {
	Node string `json:"node"`
	// Owner says who started it, and through which node.
	Owner string `json:"owner,omitempty"`
	// State is recording, paused, stopped, or missing, for the reason in Error.
	State   string `json:"state"`
	Error   string `json:"error,omitempty"`
	Records int64  `json:"records"`
	Dropped int64  `json:"dropped"`
	// DroppedSpans is how many of the dropped were spans, which may take only half of the buffer.
	DroppedSpans int64 `json:"dropped_spans,omitempty"`
	// ClockErrorSeconds, in an export, is the most by which the node's times may be off.
	ClockErrorSeconds float64 `json:"clock_error_seconds,omitempty"`
}
