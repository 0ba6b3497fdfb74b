package daemon

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"p2pd/internal/observe/profile"
	"p2pd/internal/trace"
)

const (
	// maxGathered bounds the buffers of all the nodes of one recording, and of all that are being exported through one daemon.
	maxGathered = 256 << 20
	// An export takes some six times the memory of its records, so by default there are fewer.
	defaultGathered = 64 << 20
	// clockSamples is enough for one of them to have waited in no queue.
	clockSamples = 8
	// Pages come from a few nodes at once, and may share a slow link with a job.
	gatherWidth, pageTimeout = 8, 20 * time.Second
)

// readClock takes it that the quickest question and its answer took equally long. It cannot be wrong by more than half their time.
func (d *Daemon) readClock(ctx context.Context, node string) (profile.Reading, error) {
	if now := d.tracker.Now(); node == d.config.Name {
		return profile.Reading{Theirs: now, Ours: now}, nil
	}
	best := profile.Reading{Error: math.MaxInt64}
	for range clockSamples {
		var theirs time.Duration
		before := d.tracker.Now()
		if _, err := d.ask(ctx, queryTimeout, node, topicClock, nil, &theirs); err != nil {
			return profile.Reading{}, err
		}
		if half := (d.tracker.Now() - before) / 2; half < best.Error {
			best = profile.Reading{Theirs: theirs, Ours: before + half, Error: half}
		}
	}
	return best, nil
}

// gather fetches what the nodes hold. It fails only if none gives anything.
func (p *profiling) gather(ctx context.Context, nodes []*profiled, drain bool) (*profile.Capture, error) {
	d := p.daemon
	p.mu.Lock()
	defer p.mu.Unlock()
	gathered := make([]*profile.Node, len(nodes))
	inParallel(len(nodes), maxAskedAtOnce, func(i int) { gathered[i] = p.cut(ctx, nodes[i]) })
	inParallel(len(nodes), gatherWidth, func(i int) {
		n, g := nodes[i], gathered[i]
		if g.Error == "" {
			if err := p.fetch(ctx, g); err != nil {
				*g = profile.Node{RecordingStatus: statusOf(n, obeyed{}, err)}
			}
		}
		if drain && g.Error == "" {
			n.drained, n.drainedAt = &trace.Cut{At: g.At, End: g.End, Dropped: g.Cut.Dropped}, g.Late
		} else if drain {
			n.drained = nil
		}
	})
	now := time.Now() // the time of day may have been set since the daemon started
	capture := profile.New(now.Round(0).Add(-now.Sub(d.started)), gathered)
	return capture, noneObeyed(capture.Nodes())
}

func (p *profiling) cut(ctx context.Context, n *profiled) *profile.Node {
	answer, bulk, err := p.tell(ctx, n, order{Action: orderCut, ID: p.order.ID})
	var late profile.Reading
	if err == nil {
		late, err = p.daemon.readClock(ctx, n.name)
	}
	if err != nil {
		return &profile.Node{RecordingStatus: statusOf(n, answer, err)}
	}
	answer.Cut.Unfinished = trace.Parse(nil, bulk)
	g := &profile.Node{RecordingStatus: statusOf(n, answer, nil), Host: answer.Host, Cut: answer.Cut, Wall: answer.Wall, Early: cmp.Or(n.reading, late), Late: late}
	g.RecordingStatus.Dropped = g.Cut.Dropped
	return g
}

func (p *profiling) fetch(ctx context.Context, g *profile.Node) error {
	errChanged := errors.New("it has not sent the records that it announced")
	count := g.End - g.First
	if count > uint64(p.order.Bytes/trace.RecordSize) {
		return errChanged
	}
	g.Records = make([]trace.Record, 0, int(count)+len(g.Unfinished))
	for uint64(len(g.Records)) < count {
		page, err := p.daemon.ask(ctx, pageTimeout, g.Node, topicRecords, wanted{p.order.ID, g.First + uint64(len(g.Records)), g.End}, new(any))
		if err != nil || len(page) < trace.RecordSize {
			return cmp.Or(err, errChanged)
		}
		g.Records = trace.Parse(g.Records, page)
	}
	g.Records, g.Unfinished = append(g.Records, g.Unfinished...), nil
	g.RecordingStatus.Records = int64(len(g.Records))
	return nil
}
