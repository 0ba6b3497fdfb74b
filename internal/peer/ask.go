package peer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

// Topic is a kind of question Q, with its kind of answer A.
type Topic[Q, A any] struct {
	// Name identifies the topic on the wire.
	Name string
	// Timeout bounds the wait for an answer, on the clock that skips this process's pauses. The default is 3 seconds.
	Timeout time.Duration
	// FailFast does not ask a node that the links already know to be unreachable.
	FailFast bool
	// Idempotent asks once more if the links fail, since the first question to a node that has restarted is what finds that out.
	Idempotent bool
	// Inline answers on the link's reading goroutine, and so in the order of asking. The handler must never wait.
	Inline bool
}

// Error says why a node gave no answer.
type Error struct {
	Node string
	// Cause speaks of the node as "it". It is a [*proto.Error] if the node's handler returned one.
	Cause error
	// Declined means that the node heard the question, and that Cause is its reply.
	Declined bool

	disconnected bool
}

func (e *Error) Error() string { return fmt.Sprintf("node %q: %v", e.Node, e.Cause) }
func (e *Error) Unwrap() error { return e.Cause }

// Culprit is for [proto.CulpritOf].
func (e *Error) Culprit() proto.Culprit { return proto.AtNode(e.Node) }

// Cause returns err without the name of the node, for a caller that gives that itself.
func Cause(err error) error {
	if failure, ok := errors.AsType[*Error](err); ok {
		return failure.Cause
	}
	return err
}

// Declined reports whether err is a node's own reply.
func Declined(err error) bool {
	failure, ok := errors.AsType[*Error](err)
	return ok && failure.Declined
}

// Within returns the same topic with another timeout.
func (t Topic[Q, A]) Within(timeout time.Duration) Topic[Q, A] {
	t.Timeout = timeout
	return t
}

// Ask waits for one node's answer.
func (t Topic[Q, A]) Ask(ctx context.Context, e *Exchange, node string, question Q) (A, error) {
	var answer A
	m, err := newQuestion(t.Name, question)
	if err != nil {
		return answer, err
	}

	reply, err := e.ask(ctx, node, m, policy{timeout: t.Timeout, maxOpen: maxOpenQuestions, failFast: t.FailFast, idempotent: t.Idempotent})
	if err != nil {
		return answer, err
	}

	if err := json.Unmarshal(reply.body, &answer); err != nil {
		return answer, &Error{Node: node, Cause: fmt.Errorf("its answer is malformed: %w", err)}
	}
	return answer, nil
}

// AskAll puts one question to many nodes together. Each node, even if named twice, is asked once and is in one of the results.
func (t Topic[Q, A]) AskAll(ctx context.Context, e *Exchange, nodes []string, question Q) (map[string]A, map[string]error) {
	return Each(nodes, func(node string) (A, error) { return t.Ask(ctx, e, node, question) })
}

// Tell sends a question whose answer is not wanted. It does not wait, and the question may be lost.
func (t Topic[Q, A]) Tell(e *Exchange, node string, question Q) {
	m, err := newQuestion(t.Name, question)
	if err == nil {
		_ = e.send(node, m)
	}
}

// Each is AskAll for questions that differ from node to node, or take several steps.
func Each[A any](nodes []string, ask func(node string) (A, error)) (answers map[string]A, failures map[string]error) {
	answers = map[string]A{}
	failures = map[string]error{}

	var mu sync.Mutex
	var all errgroup.Group
	all.SetLimit(maxAskedTogether)
	for _, node := range slices.Compact(slices.Sorted(slices.Values(nodes))) {
		all.Go(func() error {
			answer, err := ask(node)

			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				failures[node] = err
			} else {
				answers[node] = answer
			}
			return nil
		})
	}
	_ = all.Wait() // No goroutine returns an error.
	return answers, failures
}

func newQuestion(topic string, question any) (message, error) {
	body, err := json.Marshal(question)
	if len(body) > maxBody {
		return message{}, proto.Errorf(proto.Limit, "the question %q is longer than %d MiB", topic, maxBody>>20)
	}
	return message{kind: kindQuestion, topic: topic, body: body}, err
}

// policy is how the questions of a topic are asked.
type policy struct {
	timeout              time.Duration
	maxOpen              int
	failFast, idempotent bool
}

// call is a question that awaits its reply. Whoever takes it out of Exchange.calls may send on one of its channels.
type call struct {
	node  string
	reply chan message
	down  chan error
}

type laneKey struct{ node, topic string }

// lane limits the open questions of one topic to one node. It exists while any is open or waiting.
type lane struct {
	open  chan struct{}
	users int
}

func (e *Exchange) ask(ctx context.Context, node string, question message, p policy) (message, error) {
	if p.failFast {
		if cause := e.network.Unreachable(node); cause != nil {
			return message{}, &Error{Node: node, Cause: fmt.Errorf("it is %w", cause)}
		}
	}

	reply, err := e.askOnce(ctx, node, question, p)
	failure, failed := errors.AsType[*Error](err)
	if failed && failure.disconnected && p.idempotent {
		return e.askOnce(ctx, node, question, p)
	}
	return reply, err
}

func (e *Exchange) askOnce(ctx context.Context, node string, question message, p policy) (message, error) {
	timeout := cmp.Or(p.timeout, defaultTimeout)
	late, stop := awake.After(timeout)
	defer stop()

	key := laneKey{node, question.topic}
	l := e.enterLane(key, p.maxOpen)
	defer e.leaveLane(key)
	select {
	case l.open <- struct{}{}:
		defer func() { <-l.open }()
	case <-late:
		return message{}, e.silence(node, timeout)
	case <-ctx.Done():
		return message{}, ctx.Err()
	}

	c := &call{node: node, reply: make(chan message, 1), down: make(chan error, 1)}
	question.id = e.openCall(c)
	defer e.closeCall(question.id)
	if err := e.send(node, question); err != nil {
		return message{}, &Error{Node: node, Cause: err}
	}

	select {
	case reply := <-c.reply:
		return reply, refusalIn(node, reply)
	case cause := <-c.down:
		return message{}, &Error{Node: node, Cause: cause, disconnected: true}
	case <-late:
		return message{}, e.silence(node, timeout)
	case <-ctx.Done():
		return message{}, ctx.Err()
	}
}

func refusalIn(node string, reply message) error {
	if reply.kind != kindRefusal {
		return nil
	}
	cause := errors.New(string(reply.body))
	if reply.code != proto.OK {
		cause = &proto.Error{Code: reply.code, Text: string(reply.body)}
	}
	return &Error{Node: node, Cause: cause, Declined: true}
}

// silence explains a timeout, by the links' own account if they have one.
func (e *Exchange) silence(node string, timeout time.Duration) error {
	if cause := e.network.Unreachable(node); cause != nil {
		return &Error{Node: node, Cause: fmt.Errorf("it is %w", cause)}
	}
	return &Error{Node: node, Cause: fmt.Errorf("its daemon has not answered within %v", timeout.Round(time.Millisecond))}
}

func (e *Exchange) enterLane(key laneKey, maxOpen int) *lane {
	e.mu.Lock()
	defer e.mu.Unlock()
	l := e.lanes[key]
	if l == nil {
		l = &lane{open: make(chan struct{}, maxOpen)}
		e.lanes[key] = l
	}
	l.users++
	return l
}

func (e *Exchange) leaveLane(key laneKey) {
	e.mu.Lock()
	defer e.mu.Unlock()
	l := e.lanes[key]
	l.users--
	if l.users == 0 {
		delete(e.lanes, key)
	}
}

func (e *Exchange) openCall(c *call) (id uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.lastID++
	e.calls[e.lastID] = c
	return e.lastID
}

func (e *Exchange) closeCall(id uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.calls, id)
}
