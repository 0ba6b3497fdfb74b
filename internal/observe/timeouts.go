package observe

import (
	"context"
	"slices"
	"sync"
	"time"

	"p2pd/internal/observe/diagnose"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

const (
	// A timeout is reported late by at most what it takes to ask the nodes: as long again as the wait was, within these bounds.
	// A shorter wait is taken for polling, and asks nobody.
	minExplained, maxExplaining = 100 * time.Millisecond, time.Second
	// explainTimeout, and the wait for a cancelled send's verdict, are within the 5 seconds that a client waits for its cancellation.
	explainTimeout = 2 * time.Second
)

// Timeouts holds back the news of one client's timeouts until it can say who in the group was to blame.
// The operations have ended and let go of their memory already.
//
// Its methods but Wait may be called under any lock. Under its own, it takes only that of a stream.
type Timeouts struct {
	observer   *Observer
	ctx        context.Context
	deliver    func(proto.Done)
	explaining sync.WaitGroup

	mu      sync.Mutex
	streams map[*trace.Stream]bool
	// batches has the timeouts of each stream that is being diagnosed. Those that come meanwhile share the diagnosis.
	batches map[*trace.Stream][]proto.Done
	held    map[uint64]bool // by operation
}

// NewTimeouts returns the timeouts of a client that lasts as long as ctx. It calls deliver with no lock held.
func (o *Observer) NewTimeouts(ctx context.Context, deliver func(proto.Done)) *Timeouts {
	return &Timeouts{
		observer: o,
		ctx:      ctx,
		deliver:  deliver,
		streams:  map[*trace.Stream]bool{},
		batches:  map[*trace.Stream][]proto.Done{},
		held:     map[uint64]bool{},
	}
}

// Watch adds the stream of one of the client's ranks.
func (t *Timeouts) Watch(stream *trace.Stream) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.streams[stream] = true
}

// Forget undoes Watch.
func (t *Timeouts) Forget(stream *trace.Stream) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.streams, stream)
}

// Hold takes the end of an operation, right after its stream has been told of that.
// It reports whether it will deliver it. If not, the caller does.
func (t *Timeouts) Hold(done proto.Done) bool {
	if done.Code != proto.TimedOut {
		return false
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	for stream := range t.streams {
		op, expired := stream.Expired()
		if !expired || op.ID != done.Op || !worthExplaining(op.Record) {
			continue
		}

		t.held[done.Op] = true
		t.batches[stream] = append(t.batches[stream], done)
		if len(t.batches[stream]) == 1 {
			t.explaining.Go(func() { t.explain(stream, op.Ended-op.Submitted) })
		}
		return true
	}
	return false
}

// Holds reports whether the end of an operation is being held back.
func (t *Timeouts) Holds(op uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.held[op]
}

// Wait returns once nothing more will be delivered, which is soon after the context ends.
func (t *Timeouts) Wait() { t.explaining.Wait() }

func worthExplaining(op trace.Record) bool { return op.Ended-op.Submitted >= minExplained }

func (t *Timeouts) explain(stream *trace.Stream, waited time.Duration) {
	ctx, cancel := context.WithTimeout(t.ctx, explainTimeout)
	defer cancel()
	rank := diagnose.Place{Epoch: stream.Epoch, Rank: stream.Rank, Node: t.observer.name}
	chain := t.observer.newTracer(min(waited, maxExplaining)).follow(ctx, []diagnose.Place{rank})[0]
	var diagnosis proto.Diagnosis
	if chain != nil {
		diagnosis = chain.Diagnosis
	}

	for _, done := range t.release(stream) {
		if diagnosis.Cause != "" {
			done.Text += ". In the group, " + diagnosis.Cause
		}
		done.Culprit = rootCulprit(diagnosis, stream.Rank, done.Culprit)
		t.deliver(done)
	}
}

// rootCulprit returns the rank at the end of the chain of waits that starts with the waiter.
// That is the one to look at, since the rank that an operation has awaited may itself be waiting for another.
func rootCulprit(d proto.Diagnosis, waiter int, awaited proto.Culprit) proto.Culprit {
	if slices.Contains(d.Roots, awaited.Rank()) {
		return awaited
	}
	for _, root := range d.Roots {
		// A rank that the network holds up is a victim too.
		if root != waiter && d.Ranks[root].State != "blocked" {
			return proto.AtRank(root, d.Ranks[root].Node)
		}
	}
	return awaited
}

func (t *Timeouts) release(stream *trace.Stream) []proto.Done {
	t.mu.Lock()
	defer t.mu.Unlock()
	batch := t.batches[stream]
	delete(t.batches, stream)
	for _, done := range batch {
		delete(t.held, done.Op)
	}
	return batch
}
