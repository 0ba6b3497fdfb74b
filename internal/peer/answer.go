package peer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/version"
)

var errBusy = fmt.Errorf("its daemon is answering %d questions, which is the limit", maxAnswering)

// handler answers the questions of one topic.
type handler struct {
	inline bool
	answer func(ctx context.Context, asker string, question message) (message, error)
}

// Serve makes the exchange answer the topic. The asker gets the text of an error, and the code of a [*proto.Error].
func (t Topic[Q, A]) Serve(e *Exchange, answer func(ctx context.Context, asker string, question Q) (A, error)) {
	e.register(t.Name, handler{inline: t.Inline, answer: func(ctx context.Context, asker string, m message) (message, error) {
		var question Q
		if err := json.Unmarshal(m.body, &question); err != nil {
			return message{}, err
		}

		result, err := answer(ctx, asker, question)
		if err != nil {
			return message{}, err
		}

		body, err := json.Marshal(result)
		if len(body) > maxBody {
			return message{}, errors.New("its answer is too long")
		}
		return message{body: body}, err
	}})
}

func (e *Exchange) register(topic string, h handler) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if _, taken := e.handlers[topic]; taken {
		panic("peer: two owners serve the topic " + topic)
	}
	e.handlers[topic] = h
}

func (e *Exchange) answer(asker string, question message) {
	h, err := e.admit(question.topic)
	if errors.Is(err, context.Canceled) {
		return // The asker learns that this node has stopped from its links, which say more than a refusal.
	}
	if err != nil {
		e.reply(asker, question.id, message{}, err)
		return
	}

	run := func() {
		defer e.release()
		answer, err := h.answer(e.ctx, asker, question)
		e.reply(asker, question.id, answer, err)
	}
	if h.inline {
		run()
	} else {
		go run()
	}
}

// admit counts one more answer as under way, until release.
func (e *Exchange) admit(topic string) (handler, error) {
	e.mu.Lock()
	defer e.mu.Unlock()

	h, known := e.handlers[topic]
	switch {
	case e.ctx.Err() != nil:
		return handler{}, e.ctx.Err()
	case !known:
		return handler{}, fmt.Errorf("its daemon, p2pd %s, does not know the question %.64q", version.String(), topic)
	case e.answering >= maxAnswering && !h.inline:
		return handler{}, errBusy
	}

	e.answering++
	e.handling.Add(1)
	return h, nil
}

func (e *Exchange) release() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.answering--
	e.handling.Done()
}

// reply sends the answer, or if err is set, a refusal.
func (e *Exchange) reply(asker string, id uint64, answer message, err error) {
	if id == noAnswer {
		return
	}

	answer.kind = kindAnswer
	if err != nil {
		answer = message{kind: kindRefusal, body: []byte(err.Error())}
	}
	if coded, ok := errors.AsType[*proto.Error](err); ok {
		answer.code = coded.Code
	}

	answer.id = id
	_ = e.send(asker, answer) // If the stream is backed up, the question times out.
}
