package session

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"p2pd/internal/proto"
)

// maxSlowRequests bounds the goroutines that one client keeps busy.
const maxSlowRequests = 32

// slowRequests runs those of a client's requests that may wait, such as for other nodes. Each has a goroutine of its own.
type slowRequests struct {
	ctx     context.Context  // ends with the session
	deliver func(proto.Done) // called with no lock held
	workers sync.WaitGroup

	// mu is a leaf.
	mu      sync.Mutex
	running map[uint64]context.CancelCauseFunc // by operation
}

func newSlowRequests(ctx context.Context, deliver func(proto.Done)) *slowRequests {
	return &slowRequests{ctx: ctx, deliver: deliver, running: map[uint64]context.CancelCauseFunc{}}
}

// start answers op with the result of work, which must return soon after its context ends. No lock may be held.
// If ended is not nil, it first gets the code of that answer, which may be a failure although work succeeded.
func (r *slowRequests) start(op uint64, work func(context.Context) (any, error), ended func(proto.Code)) {
	ctx, err := r.add(op)
	if err != nil {
		r.deliver(proto.Done{Op: op, Code: proto.Limit, Text: err.Error()})
		return
	}

	r.workers.Go(func() {
		result, err := work(ctx)
		done := answer(op, result, err)

		// The work's own error is kept if it says more than that it was cancelled, such as what it was waiting for.
		cancellation, cancelled := errors.AsType[*proto.Error](context.Cause(ctx))
		if cancelled && err != nil {
			done.Code = cancellation.Code
		}
		if cancelled && errors.Is(err, context.Canceled) {
			done.Text = cancellation.Text
		}
		if r.ctx.Err() != nil {
			done.Code = proto.Cancelled
		}
		if done.Code == proto.Cancelled {
			done.Culprit = proto.Culprit{}
		}

		if ended != nil {
			ended(done.Code)
		}
		r.remove(op)
		r.deliver(done)
	})
}

// cancel reports whether the operation is one of these requests.
func (r *slowRequests) cancel(f proto.Cancel) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	cancel, found := r.running[f.Op]
	if found {
		cancel(&proto.Error{Code: f.Code, Text: f.Reason})
	}
	return found
}

// wait returns once all have ended.
func (r *slowRequests) wait() { r.workers.Wait() }

func (r *slowRequests) add(op uint64) (context.Context, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.running) >= maxSlowRequests || r.running[op] != nil {
		return nil, fmt.Errorf("this client has %d questions unanswered, which is the limit", len(r.running))
	}
	ctx, cancel := context.WithCancelCause(r.ctx)
	r.running[op] = cancel
	return ctx, nil
}

func (r *slowRequests) remove(op uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.running[op](nil)
	delete(r.running, op)
}

// noResult is the result of a request whose answer has no text.
type noResult struct{}

// answer puts a result, as JSON, or an error into the frame that ends an operation.
func answer(op uint64, result any, err error) proto.Done {
	var encoded []byte
	if err == nil && result != (noResult{}) {
		encoded, err = json.Marshal(result)
	}

	coded, hasCode := errors.AsType[*proto.Error](err)
	switch {
	case hasCode:
		return proto.Done{Op: op, Code: coded.Code, Text: err.Error(), Culprit: proto.CulpritOf(err)}
	case err != nil:
		return proto.Done{Op: op, Code: proto.Failed, Text: err.Error(), Culprit: proto.CulpritOf(err)}
	case len(encoded) > proto.MaxMeta:
		return proto.Done{Op: op, Code: proto.Limit, Text: "the answer is larger than 4 MiB: ask about less"}
	}
	return proto.Done{Op: op, Text: string(encoded)}
}
