package trace

import (
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/wire"
)

// Kind is what a record describes.
type Kind uint8

// The kinds.
const (
	KindOperation Kind = iota + 1
	KindChunkOut
	KindChunkIn
	KindReduction
	// KindSample is what an end of a connection did from Started until Ended, which equals Submitted: it moved Bytes, completed
	// Number requests, and Waited. Then Seq requests and Tag bytes were in its queue.
	KindSample
)

// Flags qualify a record.
type Flags uint8

// The flags.
const (
	Started      Flags = 1 << iota // its first byte moved
	Met                            // the other side showed up
	Unfinished                     // it was still pending when it was read
	Resent                         // an earlier copy of this chunk was given up
	Wasted                         // this copy of the chunk was not the one that counted
	Disconnected                   // the connection was waiting for the other daemon
)

// Record is something that has happened. It has no pointers, so the garbage collector never reads a recording.
type Record struct {
	Kind      Kind
	Operation Operation
	Code      proto.Code
	Flags     Flags
	Track     int32 // its place in the list that comes with the records

	// What never started leaves its queue when it ends.
	Submitted, Started, Ended time.Duration
	// Waited is, for an operation, how long it waited for Peer. For an outgoing chunk, it is how long its link has had no room since the last.
	Waited time.Duration
	// Number counts an operation in its stream, and names a chunk's flow.
	Number uint64
	// Seq is a message's or a collective's number, or a chunk's index in its flow.
	Seq   uint64
	Bytes int64
	// Tag is a message's tag. For an outgoing chunk, it is the nanoseconds for which that waited to be given a link.
	Tag int64
	// Peer is the other rank, or the last one to call a collective, or -1. For a chunk it counts the copies.
	Peer int
}

// RecordSize is a record's size in memory, and at least that on the wire.
const RecordSize = 80

// Append encodes records for another node.
func Append(w wire.Writer, records ...Record) wire.Writer {
	for _, r := range records {
		w = w.U8(uint8(r.Kind)).U8(uint8(r.Operation)).U8(uint8(r.Code)).U8(uint8(r.Flags)).Int(int(r.Track)).
			I64(int64(r.Submitted)).I64(int64(r.Started)).I64(int64(r.Ended)).I64(int64(r.Waited)).
			U64(r.Number).U64(r.Seq).I64(r.Bytes).I64(r.Tag).I64(int64(r.Peer))
	}
	return w
}

// Parse undoes Append.
func Parse(to []Record, encoded []byte) []Record {
	in := wire.NewReader(encoded)
	duration := func() time.Duration { return time.Duration(in.I64()) }
	for range len(encoded) / RecordSize {
		to = append(to, Record{
			Kind(in.U8()), Operation(in.U8()), proto.Code(in.U8()), Flags(in.U8()), int32(in.Int()),
			duration(), duration(), duration(), duration(), in.U64(), in.U64(), in.I64(), in.I64(), int(in.I64()),
		})
	}
	return to
}

// Track is where records belong: a stream, which has a Group, a link, which has a Peer, or a Connection. Reductions have the zero value.
type Track struct {
	Group string `json:"group,omitempty"`
	Epoch uint64 `json:"epoch,omitempty"`
	Rank  int    `json:"rank,omitempty"`
	Size  int    `json:"size,omitempty"`
	// Client is the same for all the streams of one connection.
	Client uint64 `json:"client,omitempty"`

	Peer      string `json:"peer,omitempty"`
	Tag       int    `json:"tag,omitempty"`
	Transport string `json:"transport,omitempty"`
	Interface string `json:"interface,omitempty"`

	Weights    Weights    `json:"weights,omitzero"`
	Connection Connection `json:"connection,omitzero"`
	// Process is set for the spans of a client.
	Process Process `json:"process,omitzero"`
}

// Connection is one end of one of NCCL's connections. Both ends have the same Name.
type Connection struct {
	Name  uint32
	Sends bool
	// A rank is -1 if the process has none.
	Rank, PeerRank             int
	Label, PeerLabel, PeerNode string
}
