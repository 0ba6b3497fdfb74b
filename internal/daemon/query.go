package daemon

// A query is a question from one daemon to another, or to itself, on the control stream.

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"p2pd/internal/awake"
	"p2pd/internal/stripe"
	"p2pd/internal/version"
	"p2pd/internal/wire"
)

type topic uint8

const (
	topicAnswer topic = iota
	topicClock
	topicRecording
	topicRecords
	topicRanks
	topicRoster
)

const (
	// queryTimeout allows for opening a control link across the world.
	queryTimeout = 3 * time.Second
	// maxQueryBacklog keeps questions and answers off a control stream that is not keeping up.
	maxQueryBacklog = 16 << 20
)

// query is a question or its answer. Its body is JSON, and bulk is for what is too much for that.
type query struct {
	topic      topic
	id         uint64
	failure    string
	body, bulk []byte
}

// declined is the answer of a node that will not do as it was asked.
type declined string

func (d declined) Error() string { return string(d) }

// asked is a question that awaits its answer.
type asked struct {
	node   string
	answer chan query
	cut    chan error
}

// cutOff is the error for a question whose links have failed. It may or may not have been heard.
type cutOff struct{ error }

func (c cutOff) Unwrap() error { return c.error }

func (q query) encode() []byte {
	return wire.Writer(nil).U8(uint8(q.topic)).U64(q.id).Text(q.failure).Bytes(q.body).Bytes(q.bulk)
}

// ask waits for a node's answer, and decodes its body into result. It must not be called with d.mu.
func (d *Daemon) ask(ctx context.Context, patience time.Duration, node string, about topic, question, result any) (bulk []byte, err error) {
	body, err := json.Marshal(question)
	if err != nil {
		return nil, err
	}
	answer, cut := make(chan query, 1), make(chan error, 1)
	d.mu.Lock()
	id := d.newID()
	d.asked[id] = asked{node, answer, cut}
	d.tellQuery(node, query{topic: about, id: id, body: body})
	d.unlock()
	late, stop := awake.After(patience)
	defer stop()
	select {
	case q := <-answer:
		if q.failure != "" {
			return nil, declined(q.failure)
		}
		return q.bulk, json.Unmarshal(q.body, result)
	case cause := <-cut:
		return nil, cutOff{cause}
	case <-ctx.Done():
		err = ctx.Err()
	case <-late:
		err = fmt.Errorf("its daemon has not answered within %v", patience.Round(time.Millisecond))
		if cause := d.links.Unreachable(node); cause != nil {
			err = fmt.Errorf("it is %w", cause)
		}
	}
	d.mu.Lock()
	defer d.unlock()
	delete(d.asked, id)
	return nil, err
}

// cutQueries ends the wait for a node whose links have failed. It needs d.mu.
func (d *Daemon) cutQueries(node string, cause error) {
	for id, waiting := range d.asked {
		if waiting.node == node {
			delete(d.asked, id)
			waiting.cut <- cause
		}
	}
}

func (d *Daemon) tellQuery(node string, q query) {
	if d.via(node).Backlog(node) < maxQueryBacklog { // otherwise the question times out
		d.tell(node, forQueries, q.encode())
	}
}

// heardQuery needs d.mu.
func (d *Daemon) heardQuery(node string, msg []byte) error {
	r := wire.NewReader(msg)
	q := query{topic: topic(r.U8()), id: r.U64(), failure: r.Text(), body: bytes.Clone(r.Bytes()), bulk: bytes.Clone(r.Bytes())}
	if r.Err() != nil {
		return r.Err()
	}
	if q.topic == topicAnswer {
		if waiting, found := d.asked[q.id]; found && waiting.node == node {
			delete(d.asked, q.id)
			waiting.answer <- q
		}
		return nil
	}
	var bulk []byte
	result, err := d.answerQuery(node, q, &bulk)
	d.tellQuery(node, q.reply(result, bulk, err))
	return nil
}

func (q query) reply(result any, bulk []byte, err error) query {
	reply := query{topic: topicAnswer, id: q.id, bulk: bulk}
	if err == nil {
		reply.body, err = json.Marshal(result)
	}
	if err == nil && len(reply.body)+len(reply.bulk) > stripe.MaxMessage-len(q.encode()) {
		err = errors.New("its answer is too long")
	}
	if err != nil {
		return query{topic: topicAnswer, id: q.id, failure: err.Error()}
	}
	return reply
}

func (d *Daemon) answerQuery(node string, q query, bulk *[]byte) (any, error) {
	switch q.topic {
	case topicClock:
		return d.tracker.Now(), nil
	case topicRecording:
		return decoded(q, func(o order) (any, error) { return d.obey(node, o, bulk) })
	case topicRecords:
		return decoded(q, func(w wanted) (any, error) { return nil, d.readRecords(node, w, bulk) })
	case topicRanks:
		return decoded(q, func(g groupID) (any, error) { return d.reportRanks(g), nil })
	case topicRoster:
		return decoded(q, func(g groupID) (any, error) { return d.roster(g), nil })
	}
	return nil, fmt.Errorf("its daemon, p2pd %s, does not know question %d", version.String(), q.topic)
}

func decoded[T any](q query, answer func(T) (any, error)) (any, error) {
	var question T
	if err := json.Unmarshal(q.body, &question); err != nil {
		return nil, err
	}
	return answer(question)
}

// inParallel calls f with each index, so many at a time, and waits.
func inParallel(count, width int, f func(i int)) {
	var all errgroup.Group
	all.SetLimit(width)
	for i := range count {
		all.Go(func() error { f(i); return nil })
	}
	_ = all.Wait() // f returns no error
}

// maxAskedAtOnce lets the silent nodes of a large cluster be waited for together.
const maxAskedAtOnce = 1024
