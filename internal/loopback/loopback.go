// Package loopback is a node's bundle to itself: the services of package link, with a memory copy for a network.
package loopback

import (
	"bytes"
	"sync"

	"p2pd/internal/fifo"
	"p2pd/internal/stripe"
)

// appetite is in chunks: one being filled, one copied and one drained, with one to spare.
const appetite = 4

// Handler is link.Handler, less Down.
type Handler interface {
	Message(node string, msg []byte)
	Sent(node string, key stripe.Key)
	Landed(node string, key stripe.Key)
}

// Bundle delivers from a goroutine of its own, so that callers may hold a lock that the handler takes.
// Its methods ignore the node that they are given.
type Bundle struct {
	node    string
	handler Handler
	done    chan struct{}

	mu               sync.Mutex
	changed          sync.Cond
	messages         fifo.Queue[[]byte]
	order            fifo.Queue[stripe.Key]
	sources, targets map[stripe.Key][]byte
	copying          stripe.Key // the zero key names no chunk
	closed           bool
}

// Start returns a running bundle.
func Start(node string, handler Handler) *Bundle {
	b := &Bundle{node: node, handler: handler, done: make(chan struct{}), sources: map[stripe.Key][]byte{}, targets: map[stripe.Key][]byte{}}
	b.changed.L = &b.mu
	go b.run()
	return b
}

// Close waits for the last call of the handler.
func (b *Bundle) Close() {
	b.change(func() { b.closed = true })
	<-b.done
}

func (b *Bundle) change(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
	b.changed.Broadcast()
}

func (b *Bundle) Send(_ string, msg []byte) { b.change(func() { b.messages.Push(bytes.Clone(msg)) }) }

func (b *Bundle) Put(_ string, c stripe.Chunk) {
	b.change(func() {
		b.sources[c.Key] = c.Data
		b.order.Push(c.Key)
	})
}

func (b *Bundle) Expect(_ string, key stripe.Key, memory []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.targets[key] = memory
}

func (b *Bundle) Recall(_ string, key stripe.Key) { b.takeBack(b.sources, key) }
func (b *Bundle) Revoke(_ string, key stripe.Key) { b.takeBack(b.targets, key) }

func (*Bundle) Width(string) int                         { return appetite }
func (*Bundle) Appetite(_ string, chunkSize int64) int64 { return appetite * chunkSize }
func (*Bundle) Backlog(string) int                       { return 0 }
func (*Bundle) Unreachable(string) error                 { return nil }

func (b *Bundle) takeBack(from map[stripe.Key][]byte, key stripe.Key) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(from, key)
	for b.copying == key {
		b.changed.Wait()
	}
}

func (b *Bundle) run() {
	defer close(b.done)
	b.mu.Lock()
	defer b.mu.Unlock()
	for !b.closed {
		switch {
		case b.messages.Len() > 0:
			msg := b.messages.Pop()
			b.mu.Unlock()
			b.handler.Message(b.node, msg)
			b.mu.Lock()
		case b.order.Len() > 0:
			b.move(b.order.Pop())
		default:
			b.changed.Wait()
		}
	}
}

// move is called with mu held, and releases it for the copy and for the handler.
func (b *Bundle) move(key stripe.Key) {
	source, target := b.sources[key], b.targets[key]
	if source == nil {
		return
	}
	delete(b.sources, key)
	delete(b.targets, key)
	b.copying = key
	b.mu.Unlock()
	copy(target, source)
	b.change(func() { b.copying = stripe.Key{} })
	if target != nil {
		b.handler.Landed(b.node, key)
	}
	b.handler.Sent(b.node, key)
	b.mu.Lock()
}
