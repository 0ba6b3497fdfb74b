package observe

import (
	"context"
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
	batches map[*trace.Stream][]timeout
	held    map[uint64]bool // by operation
}

// timeout is the end of an operation, and what that was waiting for.
type timeout struct {
	done proto.Done
	wait diagnose.Wait
}

// NewTimeouts returns the timeouts of a client that lasts as long as ctx. It calls deliver with no lock held.
func (o *Observer) NewTimeouts(ctx context.Context, deliver func(proto.Done)) *Timeouts {
	return &Timeouts{
		observer: o,
		ctx:      ctx,
		deliver:  deliver,
		streams:  map[*trace.Stream]bool{},
		batches:  map[*trace.Stream][]timeout{},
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
		t.batches[stream] = append(t.batches[stream], timeout{done, waitOf(op.Record)})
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

	for _, held := range t.release(stream) {
		done := held.done
		if chain != nil && chain.Cause != "" {
			done.Text += ". In the group, " + chain.Cause
			done.Culprit = chain.Culprit(stream.Rank, held.wait, done.Culprit)
		}
		t.deliver(done)
	}
}

func (t *Timeouts) release(stream *trace.Stream) []timeout {
	t.mu.Lock()
	defer t.mu.Unlock()
	batch := t.batches[stream]
	delete(t.batches, stream)
	for _, held := range batch {
		delete(t.held, held.done.Op)
	}
	return batch
}
