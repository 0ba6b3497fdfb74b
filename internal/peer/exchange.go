package peer

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"time"
)

const (
	// defaultTimeout allows for opening a control link across the world.
	defaultTimeout = 3 * time.Second
	// maxBody leaves room for framing within a control message.
	maxBody = 4 << 20
	// maxBacklog keeps questions and answers off a control stream that is not keeping up.
	maxBacklog = 16 << 20
	// maxOpenQuestions is for one peer and one topic. So a silent node holds up no question to another,
	// and a handler can always ask its own asker about another topic.
	maxOpenQuestions = 256
	// maxAnswering bounds the goroutines that other nodes keep busy.
	maxAnswering = 4096
	// maxAskedTogether lets the silent nodes of a large cluster be waited for together.
	maxAskedTogether = 1024
)

var errBacklog = errors.New("its control link is not keeping up")

// Network carries an exchange's messages, also to its own node. Its methods do not wait, and are called concurrently.
type Network interface {
	// Send delivers msg to the Message method of the node's exchange.
	Send(node string, msg []byte)
	// Backlog returns the bytes that wait on the node's control stream.
	Backlog(node string) int
	// Unreachable returns an error while no link to the node works. Its text follows "it is".
	Unreachable(node string) error
}

// Exchange asks and answers the questions of one node.
type Exchange struct {
	network  Network
	ctx      context.Context // of the handlers; it ends with Close
	cancel   context.CancelFunc
	handling sync.WaitGroup

	mu        sync.Mutex
	handlers  map[string]handler // by topic
	answering int
	calls     map[uint64]*call // by id
	lanes     map[laneKey]*lane
	lastID    uint64
}

// NewExchange returns an exchange that serves no topic yet.
func NewExchange(network Network) *Exchange {
	e := &Exchange{
		network:  network,
		handlers: map[string]handler{},
		calls:    map[uint64]*call{},
		lanes:    map[laneKey]*lane{},
		// Ids start from the time, so that a late answer to an earlier run of this node matches no question.
		lastID: uint64(time.Now().UnixNano()),
	}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	return e
}

// Message takes what another exchange has sent. It neither waits nor keeps msg.
func (e *Exchange) Message(node string, msg []byte) error {
	m, err := decode(msg)
	if err != nil {
		return err
	}
	m.body = bytes.Clone(m.body)

	if m.kind == kindQuestion {
		e.answer(node, m)
		return nil
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	c := e.calls[m.id]
	if c != nil && c.node == node {
		delete(e.calls, m.id)
		c.reply <- m
	}
	return nil
}

// Down fails the open questions to a node whose links have failed.
func (e *Exchange) Down(node string, cause error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for id, c := range e.calls {
		if c.node == node {
			delete(e.calls, id)
			c.down <- cause
		}
	}
}

// Close stops answering, cancels the handlers' context and waits for them. It may be repeated.
func (e *Exchange) Close() {
	e.mu.Lock()
	e.cancel()
	e.mu.Unlock()
	e.handling.Wait()
}

func (e *Exchange) send(node string, m message) error {
	if e.network.Backlog(node) >= maxBacklog {
		return errBacklog
	}
	e.network.Send(node, m.encode())
	return nil
}
