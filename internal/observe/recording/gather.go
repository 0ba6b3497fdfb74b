package recording

import (
	"cmp"
	"context"
	"math"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/internal/observe/profile"
	"p2pd/internal/trace"
)

const (
	// maxGathered bounds the buffers of all the nodes of one profile, and of all that are being exported through one daemon.
	maxGathered = 256 << 20
	// An export takes some six times the memory of its records, so by default there are fewer.
	defaultGathered = 64 << 20
	// clockSamples is enough for one of them to have waited in no queue.
	clockSamples = 8
	// Records come from a few nodes at once, since they may share a slow link with a job.
	maxDownloads = 8
)

// gather fetches what the nodes hold. It fails only if none gives anything. If draining, the next release frees what it got.
func (r *run) gather(ctx context.Context, targets []*target, draining bool) (*profile.Capture, error) {
	if err := r.turn.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer r.turn.Release(1)

	// All the nodes are cut first, so that their records end at about the same moment.
	cuts, failures := askTargets(targets, func(t *target) (*profile.Node, error) { return r.cut(ctx, t) })

	nodes := make([]*profile.Node, len(targets))
	var downloads errgroup.Group
	downloads.SetLimit(maxDownloads)
	for i, t := range targets {
		downloads.Go(func() error {
			node, err := cuts[t.node], failures[t.node]
			if err == nil {
				err = r.download(ctx, t, node)
			}
			if err != nil {
				node = &profile.Node{}
			}
			node.RecordingStatus = statusOf(t, node.RecordingStatus, err)
			nodes[i] = node
			return nil
		})
	}
	_ = downloads.Wait() // Each node's status has its error.

	if draining {
		for i, t := range targets {
			t.drained = drainOf(nodes[i])
		}
	}

	// The time of day may have been set since the daemon started, so zero is counted back from now.
	now := time.Now()
	zero := now.Round(0).Add(-now.Sub(r.controller.recorder.zero))
	capture := profile.New(zero, nodes)
	return capture, errIfNoneAnswered(capture.Nodes())
}

func drainOf(n *profile.Node) *drain {
	if n.Error != "" {
		return nil
	}
	return &drain{cut: trace.Cut{At: n.At, End: n.End, Dropped: n.Cut.Dropped, DroppedSpans: n.Cut.DroppedSpans}, clock: n.Late}
}

// cut returns all that a node has to say but its finished records.
func (r *run) cut(ctx context.Context, t *target) (*profile.Node, error) {
	answer, err := cutTopic.Ask(ctx, r.controller.peers, t.node, r.recording)
	if err != nil {
		return nil, err
	}
	late, err := r.controller.readClock(ctx, t.node)
	if err != nil {
		return nil, err
	}

	answer.Cut.Unfinished = trace.Parse(nil, answer.Unfinished)
	answer.Status.Dropped = answer.Cut.Dropped
	answer.Status.DroppedSpans = answer.Cut.DroppedSpans
	return &profile.Node{
		RecordingStatus: answer.Status,
		Host:            answer.Host,
		Cut:             answer.Cut,
		Wall:            answer.Wall,
		Early:           cmp.Or(t.clock, late),
		Late:            late,
	}, nil
}

// download adds the records to a node that has been cut.
func (r *run) download(ctx context.Context, t *target, n *profile.Node) error {
	fitsBuffer := func(size int64) error {
		if size > r.settings.Bytes || uint64(size/trace.RecordSize) != n.End-n.First {
			return errNoRecords
		}
		return nil
	}
	encoded, err := recordsTopic.Download(ctx, r.controller.peers, t.node, span{ID: r.recording, First: n.First, End: n.End}, fitsBuffer)
	if err != nil {
		return err
	}

	n.Records = make([]trace.Record, 0, len(encoded)/trace.RecordSize+len(n.Unfinished))
	n.Records = trace.Parse(n.Records, encoded)
	n.Records = append(n.Records, n.Unfinished...)
	n.Unfinished = nil
	n.RecordingStatus.Records = int64(len(n.Records))
	return nil
}

// readClock takes it that the quickest question and its answer took equally long. It cannot be wrong by more than half their time.
func (c *Controller) readClock(ctx context.Context, node string) (profile.Reading, error) {
	now := c.recorder.tracker.Now
	if node == c.recorder.node {
		at := now()
		return profile.Reading{Theirs: at, Ours: at}, nil
	}

	best := profile.Reading{Error: math.MaxInt64}
	for range clockSamples {
		before := now()
		theirs, err := clockTopic.Ask(ctx, c.peers, node, struct{}{})
		if err != nil {
			return profile.Reading{}, err
		}
		half := (now() - before) / 2
		if half < best.Error {
			best = profile.Reading{Theirs: theirs, Ours: before + half, Error: half}
		}
	}
	return best, nil
}
