package recording

import (
	"time"

	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

var (
	// The clock is read inline, since a wait for a goroutine would add to the error of the reading.
	clockTopic = peer.Topic[struct{}, time.Duration]{Name: "clock", Inline: true}
	// Commands run inline, so that a node that was frozen meets a start before the discard that gave up on it.
	commandTopic = peer.Topic[command, proto.RecordingStatus]{Name: "recording.command", Inline: true}
	// A shared recording is asked for by what it is shared as. The answer is nil if the node holds none.
	sharedTopic  = peer.Topic[string, *shared]{Name: "recording.shared"}
	cutTopic     = peer.Topic[recordingID, cut]{Name: "recording.cut"}
	recordsTopic = peer.Blob[span]{Name: "recording.records", Timeout: 20 * time.Second}
)

// recordingID is unique because each controller numbers its own.
type recordingID struct {
	Starter string // the node of the controller that started it
	Number  uint64
}

// command is one of the actions of a [proto.ProfileRequest]. Each of the starter's renews the lease.
type command struct {
	Action string
	ID     recordingID

	// Settings come with a start.
	Settings settings `json:",omitzero"`
	// Released comes with a release, and is what the controller has exported.
	Released *trace.Cut `json:",omitempty"`
}

type settings struct {
	Owner           string
	Bytes           int64
	OperationsOnly  bool
	Duration, Lease time.Duration

	// Only a shared recording has these. Nodes tells those who join it where it runs.
	SharedAs string   `json:",omitempty"`
	Nodes    []string `json:",omitempty"`
}

// shared is what a controller needs to join a recording.
type shared struct {
	ID       recordingID
	Settings settings
}

// cut describes a recording at one moment.
type cut struct {
	Status proto.RecordingStatus
	Cut    trace.Cut
	// Unfinished is the encoded records of the operations that were pending.
	Unfinished []byte
	Host       string
	// Wall is the node's time of day.
	Wall time.Time
}

// span names a recording's records from First up to End.
type span struct {
	ID         recordingID
	First, End uint64
}
