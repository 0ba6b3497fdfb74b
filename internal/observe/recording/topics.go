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
	// A cut is asked for by the recording's id.
	cutTopic     = peer.Topic[uint64, cut]{Name: "recording.cut"}
	recordsTopic = peer.Blob[span]{Name: "recording.records", Timeout: 20 * time.Second}
)

// command is one of the actions of a [proto.ProfileRequest]. Every command renews the lease.
type command struct {
	Action string
	ID     uint64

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
type span struct{ ID, First, End uint64 }
