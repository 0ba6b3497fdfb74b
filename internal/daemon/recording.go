package daemon

// This is the side of profiling that records. The daemon of whoever asked for it gives the orders: see profile.go.

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/link"
)

const (
	// These bound all the recordings on one node. Each costs every chunk and operation a little time.
	maxRecordedBytes = 256 << 20
	maxRecordings    = 16
	// recordsPerPage keeps small messages from waiting long behind a page of them.
	recordsPerPage = 4096
)

// orderCut is the one order that is not among a client's actions. Every order renews the lease.
const orderCut = "cut"

type order struct {
	Action string
	ID     uint64

	Owner           string        `json:",omitempty"`
	Bytes           int64         `json:",omitempty"`
	OperationsOnly  bool          `json:",omitempty"`
	Duration, Lease time.Duration `json:",omitempty"`

	Released *trace.Cut `json:",omitempty"`
}

// obeyed answers an order. The cut's unfinished operations come as bulk.
type obeyed struct {
	Status proto.RecordingStatus
	Cut    trace.Cut `json:",omitzero"`
	Host   string    `json:",omitempty"`
	Wall   time.Time `json:",omitzero"`
}

// wanted asks for a page of records.
type wanted struct{ ID, First, End uint64 }

type recordingID struct {
	node string
	id   uint64
}

// recording is held for as long as its lease is renewed. Daemon.mu guards it.
type recording struct {
	*trace.Recording
	started     order
	state       string
	lease, stop *awake.Timer
}

var errNoRecording = errors.New("it does not hold this recording: it was out of reach at the start or for long since, or it has restarted")

func (d *Daemon) obey(node string, o order, bulk *[]byte) (result obeyed, err error) {
	id := recordingID{node, o.ID}
	r := d.recordings[id]
	switch {
	case r == nil && o.Action == proto.ProfileStart:
		if r, err = d.record(id, o); err != nil {
			return result, err
		}
	case r == nil:
		return result, errNoRecording
	}
	r.lease.Reset(r.started.Lease)
	switch o.Action {
	case proto.ProfilePause:
		r.enter(proto.Paused)
	case proto.ProfileResume:
		r.enter(proto.Recording)
	case proto.ProfileStop:
		r.enter(proto.Stopped)
	case proto.ProfileDiscard:
		d.discard(id)
	case proto.ProfileRelease:
		if o.Released != nil {
			r.Release(*o.Released)
		}
	case orderCut:
		result.Host, _ = os.Hostname() // without it, a trace of torch's is placed by its rank
		result.Cut, result.Wall = r.Cut(), time.Now()
		result.Wall = result.Wall.Add(result.Cut.At - result.Wall.Sub(d.started))
		*bulk = trace.Append(nil, result.Cut.Unfinished...)
	}
	result.Status = d.describeRecording(r)
	return result, nil
}

func (d *Daemon) record(id recordingID, o order) (*recording, error) {
	switch free := maxRecordedBytes - d.recordedBytes(); {
	case d.stopped():
		return nil, errStopping
	case len(d.recordings) >= maxRecordings:
		return nil, fmt.Errorf("it holds %d recordings, which is the limit", maxRecordings)
	case o.Bytes < minBuffer || o.Bytes > free:
		return nil, fmt.Errorf("other recordings leave it %s for a buffer", humanize.IBytes(uint64(free)))
	}
	r := &recording{Recording: d.tracker.Record(o.Bytes, !o.OperationsOnly), started: o, state: proto.Recording}
	r.lease = d.after(o.Lease, func() { d.discard(id) })
	r.stop = d.after(cmp.Or(o.Duration, maxDuration), func() { r.enter(proto.Stopped) })
	d.recordings[id] = r
	return r, nil
}

func (r *recording) enter(state string) {
	if r.state != proto.Stopped {
		r.state = state
		r.Pause(state != proto.Recording)
	}
}

func (d *Daemon) discard(id recordingID) {
	if r := d.recordings[id]; r != nil {
		r.enter(proto.Stopped)
		r.Discard()
		r.lease.Stop()
		r.stop.Stop()
		delete(d.recordings, id)
	}
}

func (d *Daemon) readRecords(node string, w wanted, bulk *[]byte) error {
	r := d.recordings[recordingID{node, w.ID}]
	if r == nil {
		return errNoRecording
	}
	*bulk = trace.Append(nil, r.Read(w.First, min(w.End, w.First+recordsPerPage))...)
	return nil
}

func (d *Daemon) recordedBytes() (bytes int64) {
	for _, r := range d.recordings {
		bytes += r.started.Bytes
	}
	return bytes
}

func (d *Daemon) describeRecording(r *recording) proto.RecordingStatus {
	status := proto.RecordingStatus{Node: d.config.Name, Owner: r.started.Owner, State: r.state}
	status.Records, status.Dropped = r.Used()
	return status
}

func (d *Daemon) describeRecordings() []proto.RecordingStatus {
	all := []proto.RecordingStatus{}
	for _, r := range slices.SortedFunc(maps.Values(d.recordings), func(a, b *recording) int { return cmp.Compare(a.started.ID, b.started.ID) }) {
		all = append(all, d.describeRecording(r))
	}
	return all
}

// crossed runs under the links' lock, and not under d.mu.
func (d *Daemon) crossed(c link.Crossing) {
	if !d.tracker.Listening() {
		return
	}
	uptime := func(t time.Time) time.Duration { return awake.Real(t).Sub(d.started) }
	r := trace.Record{
		Kind: trace.KindChunkIn, Submitted: uptime(c.Assigned), Started: uptime(c.Ended), Ended: uptime(c.Ended),
		Waited: c.Full, Number: c.Flow, Seq: uint64(c.Index), Bytes: c.Size, Tag: int64(c.Assigned.Sub(c.Put)), Peer: int(c.Attempt),
	}
	if c.Role == link.Outgoing {
		r.Kind = trace.KindChunkOut
	}
	if !c.Begun.IsZero() {
		r.Flags, r.Started = trace.Started, uptime(c.Begun)
	}
	if c.Resent {
		r.Flags |= trace.Resent
	}
	if !c.Counted {
		r.Flags |= trace.Wasted
	}
	d.tracker.Add(trace.Track{Peer: c.Peer, Tag: c.Tag, Transport: string(c.Transport), Interface: c.Interface}, r)
}
