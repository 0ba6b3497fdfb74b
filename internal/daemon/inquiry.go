package daemon

// An inquiry is a request whose answer takes a while, because other nodes must be asked.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"p2pd/internal/proto"
)

// maxInquiries bounds the goroutines that one client keeps busy.
const maxInquiries = 32

// inquire runs work outside the lock, and answers op with the result, unless the client has cancelled it. It needs d.mu.
func (s *session) inquire(op uint64, work func(context.Context) (any, error)) {
	if s.tooCurious(op) {
		return
	}
	ctx, cancel := context.WithCancel(s.ctx) //nolint:gosec // endInquiry calls it
	s.inquiries[op] = cancel
	s.inquiring++
	var done proto.Done
	s.daemon.offload(func() {
		result, err := work(ctx)
		done = answer(op, result, err)
	}, func() {
		s.inquiring--
		s.endInquiry(done)
	})
}

// investigate is inquire for work that ends as soon as it is cancelled, and whose error then says what it was waiting for.
// ended runs under the lock, with the code that the client gets.
func (s *session) investigate(op uint64, work func(context.Context) (any, error), ended func(proto.Code)) {
	if s.tooCurious(op) {
		return
	}
	ctx, cancel := context.WithCancelCause(s.ctx)
	s.investigations[op] = cancel
	s.inquiring++
	var done proto.Done
	s.daemon.offload(func() {
		result, err := work(ctx)
		done = answer(op, result, err)
		if givenUp, ok := errors.AsType[*proto.Error](context.Cause(ctx)); ok && err != nil {
			if done.Code = givenUp.Code; errors.Is(err, context.Canceled) {
				done.Text = givenUp.Text
			}
		}
	}, func() {
		s.inquiring--
		delete(s.investigations, op)
		if cancel(nil); s.ctx.Err() != nil {
			done.Code = proto.Cancelled
		} else {
			queue(s, done)
		}
		ended(done.Code)
	})
}

func (s *session) tooCurious(op uint64) bool {
	over := s.inquiring >= maxInquiries || s.inquiries[op] != nil || s.investigations[op] != nil
	if over {
		queue(s, proto.Done{Op: op, Code: proto.Limit, Text: fmt.Sprintf("this client has %d questions unanswered, which is the limit", s.inquiring)})
	}
	return over
}

// endInquiry reports false if the client awaits no such answer.
func (s *session) endInquiry(done proto.Done) bool {
	cancel := s.inquiries[done.Op]
	if cancel == nil {
		return false
	}
	cancel()
	if delete(s.inquiries, done.Op); s.ctx.Err() == nil {
		queue(s, done)
	}
	return true
}

func answer(op uint64, result any, err error) proto.Done {
	var encoded []byte
	if err == nil {
		encoded, err = json.Marshal(result)
	}
	switch coded, ok := errors.AsType[*proto.Error](err); {
	case ok:
		return proto.Done{Op: op, Code: coded.Code, Text: err.Error()}
	case err != nil:
		return proto.Done{Op: op, Code: proto.Failed, Text: err.Error()}
	case len(encoded) > proto.MaxMeta:
		return proto.Done{Op: op, Code: proto.Limit, Text: "the answer is larger than 4 MiB: ask about less"}
	}
	return proto.Done{Op: op, Text: string(encoded)}
}
