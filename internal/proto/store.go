package proto

import (
	"encoding/json"
	"time"

	"p2pd/internal/wire"
)

const (
	// MaxDescription bounds the names, shapes and hashes of a version, as JSON: some five million tensors or shards.
	MaxDescription = 1 << 30
	// MaxMetadata bounds what a publisher attaches to a version, as JSON.
	MaxMetadata = 1 << 20
	// MaxListedMetadata is small because every node reports it, for every version, whenever it is asked.
	MaxListedMetadata = 256
)

// Store carries a StoreRequest as JSON. After a draft, an open, a compare or an upload, its Op is the handle that Move and Release name.
type Store struct {
	Op      uint64
	Request string
}

// Move copies Length bytes between Slot, which counts from the start of a work area or a bank, and Offset in a handle's bytes: into a draft, an upload or a comparison, in order, or out of an open version.
// It is Aborted if the handle is from before the daemon's restart.
type Move struct {
	Op, Handle, Region   uint64
	Offset, Length, Slot int64
}

// Release gives a handle up.
type Release struct{ Handle uint64 }

func (f Store) Append(to []byte) []byte {
	return finish(to, begin(to, KindStore).U64(f.Op).Text(f.Request))
}

func (f *Store) Parse(r *wire.Reader) { *f = Store{r.U64(), r.Text()} }

func (f Move) Append(to []byte) []byte {
	return finish(to, begin(to, KindMove).U64(f.Op).U64(f.Handle).U64(f.Region).I64(f.Offset).I64(f.Length).I64(f.Slot))
}

func (f *Move) Parse(r *wire.Reader) { *f = Move{r.U64(), r.U64(), r.U64(), r.I64(), r.I64(), r.I64()} }

func (f Release) Append(to []byte) []byte { return finish(to, begin(to, KindRelease).U64(f.Handle)) }

func (f *Release) Parse(r *wire.Reader) { *f = Release{r.U64()} }

// The actions of a StoreRequest, and their results.
const (
	StoreDraft  = "draft"  // Draft
	StoreCommit = "commit" // the version's number; Aborted if a draft is gone
	StoreOpen   = "open"   // Opened
	StoreList   = "list"   // Inventory
	StoreDelete = "delete" // Inventory, of what was deleted

	// What is moved into a comparison is checked against a stream's hashes. The first next fetches all that did not match.
	StoreCompare = "compare" // null
	StoreNext    = "next"    // Available; both are Aborted if the stream is gone

	// A request above MaxMeta is moved into an upload, which StoreUploaded then carries out and releases.
	StoreUpload   = "upload"   // null
	StoreUploaded = "uploaded" // that of the uploaded request; Aborted if the upload is gone
)

// StoreRequest has the fields of every action.
type StoreRequest struct {
	Action string `json:"action"`
	Name   string `json:"name"`
	Token  string `json:"token"`

	// A draft's bytes are those of its Entries, end to end. Listing is opaque, and says that they are files.
	Entries []Entry         `json:"entries,omitempty"`
	Listing json.RawMessage `json:"listing,omitempty"`
	// Drafts make up one version. Of two that hold the same part of a tensor, the first counts.
	Drafts []Draft `json:"drafts,omitempty"`
	// Metadata is the publisher's own, and is kept with the version.
	Metadata json.RawMessage `json:"metadata,omitempty"`
	// Skeleton says how Python nests the version's tensors, and holds the values among them. The daemon does not read it.
	Skeleton string `json:"skeleton,omitempty"`

	// Version, unless it is 0, is the one to open or to delete.
	Version int64 `json:"version,omitempty"`
	// NewerThan is a number that the version to open, or to commit, must be above.
	NewerThan int64 `json:"newer_than,omitempty"`
	// Keys are the tensors to open, or null for all. With Files, a version that has a listing opens as it was written.
	Keys  []string `json:"keys"`
	Files bool     `json:"files,omitempty"`
	// Branches lets a key also stand for every tensor named KEY.*, or for none, if the version has a skeleton.
	// It lets a name of Like do so in any version.
	Branches bool `json:"branches,omitempty"`
	// Like, in place of Keys, opens the tensors whose names resemble some. There may be none.
	Like *Likeness `json:"like,omitempty"`
	// Stream opens a version before its bytes are on the node. Handle, in a compare or a next, is that of such an open.
	Stream bool   `json:"stream,omitempty"`
	Handle uint64 `json:"handle,omitempty"`

	// Size is that of an upload, and Upload the handle of one that has been written.
	Size   int64  `json:"size,omitempty"`
	Upload uint64 `json:"upload,omitempty"`
}

// Likeness selects tensors for a client that does not know how the publisher's model was wrapped.
// A tensor is selected if its name is among Names, once those of its dotted parts that are in Ignore have been left out.
type Likeness struct {
	Names  []string `json:"names"`
	Ignore []string `json:"ignore"`
}

// Entry is a tensor, or one rank's shard of it.
type Entry struct {
	Name  string  `json:"name"`
	Kind  string  `json:"kind,omitempty"`
	DType string  `json:"dtype"`
	Shape []int64 `json:"shape"`
	// Size is the bytes that are written for it.
	Size int64 `json:"size"`
	// Start and Extent are the box that a shard covers.
	Start  []int64 `json:"start,omitempty"`
	Extent []int64 `json:"extent,omitempty"`
	// SameAs names an earlier entry with the same bytes. In a draft it then has none of its own.
	SameAs *string `json:"same_as,omitempty"`
	// Filler is a file's bytes that are no tensor.
	Filler bool `json:"filler,omitempty"`
}

// Draft names one rank's part of a version that is not yet committed.
type Draft struct {
	Node string `json:"node"`
	ID   uint64 `json:"id"`
}

// Opened describes a version whose bytes are all on the node, unless it is a stream. Move reads those of Entries, end to end, or the files of Listing.
type Opened struct {
	Version int64           `json:"version"`
	Entries []Entry         `json:"entries"`
	Listing json.RawMessage `json:"listing,omitempty"`
	// Others are the names of the tensors that Like did not select.
	Others []string `json:"others,omitempty"`
	// Metadata is null if the publisher gave none.
	Metadata json.RawMessage `json:"metadata"`
	// Skeleton is that of the commit. It is left out if Keys were given without Branches.
	Skeleton string `json:"skeleton,omitempty"`
	// Long, if the answer is above MaxMeta, is where Move finds it as JSON. Only Version comes with it.
	Long *Range `json:"long,omitempty"`
	// Lost, unless it is empty, says why the version cannot be had.
	Lost string `json:"lost,omitempty"`
	// LostNode is the node at fault for that, if there is one.
	LostNode string `json:"lost_node,omitempty"`
}

// Range is some of a handle's bytes.
type Range struct {
	Offset int64 `json:"offset"`
	Size   int64 `json:"size"`
}

// End is the offset of the first byte after it.
func (r Range) End() int64 { return r.Offset + r.Size }

// AppendRange adds a range to a list, as part of the last one if it continues that.
func AppendRange(ranges []Range, next Range) []Range {
	last := len(ranges) - 1
	if last < 0 || ranges[last].End() != next.Offset {
		return append(ranges, next)
	}
	ranges[last].Size += next.Size
	return ranges
}

// Available is more of a stream, which Move can now read.
type Available struct {
	Ranges []Range `json:"ranges"`
	// Left is the bytes that later answers will have.
	Left int64 `json:"left"`
	// Lost, unless it is empty, says why those cannot be had.
	Lost string `json:"lost,omitempty"`
	// LostNode is the node at fault for that, if there is one.
	LostNode string `json:"lost_node,omitempty"`
}

// Inventory lists versions, by name and then oldest first.
type Inventory struct {
	Versions []StoredVersion `json:"versions"`
	// Silent are the nodes that did not answer.
	Silent []string `json:"silent"`
	// Doubt, unless it is empty, says why those may well hold versions that are not listed.
	Doubt string `json:"doubt,omitempty"`
	// DoubtNode is the silent node that the doubt is about, if there is one.
	DoubtNode string `json:"doubt_node,omitempty"`
}

// StoredVersion is one version, and where it is.
type StoredVersion struct {
	Name      string    `json:"name"`
	Version   int64     `json:"version"`
	Bytes     int64     `json:"bytes"`
	Tensors   int       `json:"tensors"`
	Published time.Time `json:"published"`
	// Others are the names of the tensors that Like did not select.
	Others []string `json:"others,omitempty"`
	// Metadata is null if the publisher gave none, or more than MaxListedMetadata.
	Metadata json.RawMessage `json:"metadata"`
	// Whole are the nodes that hold all of it, and Partial those that hold shards, some keys, or what has arrived so far.
	Whole   []string `json:"whole"`
	Partial []string `json:"partial"`
}

// StoreStatus is one node's use of its store, for all tokens together.
type StoreStatus struct {
	UsedBytes  int64 `json:"used_bytes"`
	LimitBytes int64 `json:"limit_bytes"`
	Versions   int   `json:"versions"`
}
