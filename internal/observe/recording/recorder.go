package recording

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"p2pd/internal/awake"
	"p2pd/internal/peer"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
	"p2pd/link"
)

// These bound all the recordings on one node. Each costs every chunk and operation a little time.
const (
	MaxBytes      = 256 << 20
	maxRecordings = 16
)

var (
	errStopping    = errors.New("the daemon is stopping")
	errNoRecording = errors.New("it does not hold this recording: it was out of reach at the start or for long since, or it has restarted")
	errNoRecords   = errors.New("it has not sent the records that it announced")
)

// Sampler records what has no events of its own.
type Sampler interface {
	// SetSampling starts or stops its sweeps, and Sweep brings the next one forward.
	SetSampling(on bool)
	Sweep()
}

// Recorder holds one node's recordings.
type Recorder struct {
	// Spans takes the buffers of the clients that add any.
	Spans *SpanCollector

	node    string
	tracker *trace.Tracker
	sampler Sampler
	zero    time.Time // when the tracker's clock showed 0

	// mu is taken before the sampler's locks and the tracker's. The data path never takes it.
	mu         sync.Mutex
	recordings map[recordingID]*recording
	closed     bool
}

type recording struct {
	buffer   *trace.Recording
	settings settings
	started  time.Time

	// Recorder.mu guards the rest.
	state           string // proto.Recording, Paused or Stopped
	lease, duration *awake.Timer
}

// NewRecorder returns a recorder that obeys the controllers of all nodes. The tracker's clock counts from zero.
func NewRecorder(node string, peers *peer.Exchange, tracker *trace.Tracker, sampler Sampler, zero time.Time) *Recorder {
	r := &Recorder{node: node, tracker: tracker, zero: zero, recordings: map[recordingID]*recording{}}
	r.Spans = &SpanCollector{tracker: tracker, sources: map[*SpanSource]bool{}}
	r.sampler = samplers{sampler, r.Spans}
	clockTopic.Serve(peers, r.answerClock)
	commandTopic.Serve(peers, r.answerCommand)
	sharedTopic.Serve(peers, r.answerShared)
	cutTopic.Serve(peers, r.answerCut)
	recordsTopic.Serve(peers, r.answerRecords)
	return r
}

// Close discards every recording, and refuses new ones.
func (r *Recorder) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	for id := range r.recordings {
		r.discard(id)
	}
}

// Status describes the recordings, oldest first.
func (r *Recorder) Status() []proto.RecordingStatus {
	r.mu.Lock()
	defer r.mu.Unlock()
	byAge := func(a, b recordingID) int { return cmp.Compare(a.Number, b.Number) }
	all := []proto.RecordingStatus{}
	for _, id := range slices.SortedFunc(maps.Keys(r.recordings), byAge) {
		all = append(all, r.describe(r.recordings[id]))
	}
	return all
}

// Bytes returns the size of all the recordings' buffers.
func (r *Recorder) Bytes() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.bytes()
}

// Crossed records one copy of a chunk. The links call it, so it takes no lock unless something is being recorded.
func (r *Recorder) Crossed(c link.Crossing) {
	if !r.tracker.Listening() {
		return
	}

	uptime := func(t time.Time) time.Duration { return awake.Real(t).Sub(r.zero) }
	record := trace.Record{
		Kind:      trace.KindChunkIn,
		Submitted: uptime(c.Assigned),
		Started:   uptime(c.Ended),
		Ended:     uptime(c.Ended),
		Waited:    c.Full,
		Number:    c.Flow,
		Seq:       uint64(c.Index),
		Bytes:     c.Size,
		Tag:       int64(c.Assigned.Sub(c.Put)),
		Peer:      int(c.Attempt),
	}
	if c.Role == link.Outgoing {
		record.Kind = trace.KindChunkOut
	}
	if !c.Begun.IsZero() {
		record.Flags |= trace.Started
		record.Started = uptime(c.Begun)
	}
	if c.Resent {
		record.Flags |= trace.Resent
	}
	if !c.Counted {
		record.Flags |= trace.Wasted
	}

	r.tracker.Add(trace.Track{Peer: c.Peer, Tag: c.Tag, Transport: string(c.Transport), Interface: c.Interface}, record)
}

func (r *Recorder) answerClock(context.Context, string, struct{}) (time.Duration, error) {
	return r.tracker.Now(), nil
}

func (r *Recorder) answerCommand(_ context.Context, asker string, c command) (proto.RecordingStatus, error) {
	r.mu.Lock()
	defer r.mu.Unlock()

	id := c.ID
	if c.Action == proto.ProfileStart && r.recordings[id] == nil {
		if err := r.start(id, c.Settings); err != nil {
			return proto.RecordingStatus{}, err
		}
	}
	rec := r.recordings[id]
	if rec == nil {
		return proto.RecordingStatus{}, errNoRecording
	}
	if asker == id.Starter {
		rec.lease.Reset(rec.settings.Lease)
	}

	switch c.Action {
	case proto.ProfilePause:
		r.enter(rec, proto.Paused)
	case proto.ProfileResume:
		r.enter(rec, proto.Recording)
	case proto.ProfileStop:
		r.enter(rec, proto.Stopped)
	case proto.ProfileDiscard:
		r.discard(id)
	case proto.ProfileRelease:
		if c.Released != nil {
			rec.buffer.Release(*c.Released)
		}
	}
	return r.describe(rec), nil
}

// answerShared returns the newest recording that is shared as that, or nil.
func (r *Recorder) answerShared(_ context.Context, _, sharedAs string) (*shared, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var newest *shared
	var started time.Time
	for id, rec := range r.recordings {
		matches := sharedAs != "" && rec.settings.SharedAs == sharedAs
		if matches && rec.started.After(started) {
			newest = &shared{ID: id, Settings: rec.settings}
			started = rec.started
		}
	}
	return newest, nil
}

func (r *Recorder) answerCut(_ context.Context, _ string, id recordingID) (cut, error) {
	rec := r.find(id)
	if rec == nil {
		return cut{}, errNoRecording
	}

	r.sampler.Sweep()
	// This asks the engines about pending collectives, so it must not hold r.mu.
	answer := cut{Cut: rec.buffer.Cut()}
	answer.Unfinished = trace.Append(nil, answer.Cut.Unfinished...)
	answer.Host, _ = os.Hostname() // Without it, a trace of torch's is placed by its rank.

	now := time.Now()
	sinceCut := now.Sub(r.zero) - answer.Cut.At
	answer.Wall = now.Add(-sinceCut)

	r.mu.Lock()
	defer r.mu.Unlock()
	answer.Status = r.describe(rec)
	return answer, nil
}

func (r *Recorder) answerRecords(_ string, s span) (peer.Content, error) {
	rec := r.find(s.ID)
	if rec == nil {
		return nil, errNoRecording
	}
	if s.End-s.First > MaxBytes/trace.RecordSize {
		return nil, errNoRecords
	}
	return encodedRecords{rec.buffer, s}, nil
}

func (r *Recorder) find(id recordingID) *recording {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.recordings[id]
}

// start needs r.mu, as do discard, bytes, describe and enter.
func (r *Recorder) start(id recordingID, s settings) error {
	free := MaxBytes - r.bytes()
	switch {
	case r.closed:
		return errStopping
	case len(r.recordings) >= maxRecordings:
		return fmt.Errorf("it holds %d recordings, which is the limit", maxRecordings)
	case s.Bytes < minBuffer || s.Bytes > free:
		return fmt.Errorf("other recordings leave it %s for a buffer", humanize.IBytes(uint64(free)))
	}

	r.sampler.Sweep() // What came before belongs to other recordings alone.
	rec := &recording{buffer: r.tracker.Record(s.Bytes, !s.OperationsOnly), settings: s, started: time.Now(), state: proto.Recording}
	rec.lease = r.after(s.Lease, func() { r.discard(id) })
	rec.duration = r.after(cmp.Or(s.Duration, maxDuration), func() { r.enter(rec, proto.Stopped) })
	r.recordings[id] = rec
	r.sampler.SetSampling(true)
	return nil
}

// after runs f under r.mu, once the daemon has run for that long.
func (r *Recorder) after(delay time.Duration, f func()) *awake.Timer {
	return awake.AfterFunc(delay, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		f()
	})
}

func (r *Recorder) discard(id recordingID) {
	rec := r.recordings[id]
	if rec == nil {
		return
	}
	r.enter(rec, proto.Stopped)
	rec.buffer.Discard()
	rec.lease.Stop()
	rec.duration.Stop()
	delete(r.recordings, id)
}

func (r *Recorder) bytes() (total int64) {
	for _, rec := range r.recordings {
		total += rec.settings.Bytes
	}
	return total
}

func (r *Recorder) describe(rec *recording) proto.RecordingStatus {
	status := proto.RecordingStatus{Node: r.node, Owner: rec.settings.Owner, State: rec.state}
	status.Records, status.Dropped, status.DroppedSpans = rec.buffer.Used()
	return status
}

func (r *Recorder) enter(rec *recording, state string) {
	if rec.state == proto.Stopped {
		return
	}
	r.sampler.Sweep() // No sample then spans the change.
	rec.state = state
	rec.buffer.Pause(state != proto.Recording)

	anyRuns := false
	for _, other := range r.recordings {
		anyRuns = anyRuns || other.state == proto.Recording
	}
	r.sampler.SetSampling(anyRuns)
}

// encodedRecords is a span of a buffer as bytes. It encodes only the page that is read.
type encodedRecords struct {
	buffer *trace.Recording
	span
}

func (e encodedRecords) Size() int64 { return int64(e.End-e.First) * trace.RecordSize }

func (e encodedRecords) ReadAt(p []byte, offset int64) (int, error) {
	// A page may begin and end inside a record.
	first := e.First + uint64(offset/trace.RecordSize)
	end := min(e.End, first+uint64(len(p)/trace.RecordSize)+2)
	records := e.buffer.Read(first, end)
	if uint64(len(records)) != end-first {
		return 0, errNoRecords
	}

	encoded := trace.Append(nil, records...)
	n := copy(p, encoded[offset%trace.RecordSize:])
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}
