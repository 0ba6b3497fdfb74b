// Package loopback is a node's bundle to itself: the services of package link, with a memory copy for a network.
//
// One goroutine delivers messages in order, and several others copy chunks, so a message never waits for a copy.
package loopback

import (
	"bytes"
	"runtime"
	"slices"
	"sync"

	"p2pd/internal/fifo"
	"p2pd/internal/shm"
	"p2pd/internal/stripe"
)

// maxCopiers is about as many cores as it takes to use up the bandwidth of memory.
const maxCopiers = 8

// Handler is link.Handler, less Down.
type Handler interface {
	Message(node string, msg []byte)
	Arriving(node string, key stripe.Key, length int) (wanted bool)
	Landed(node string, key stripe.Key)
	Sent(node string, key stripe.Key)
	Refused(node string, key stripe.Key)
}

// Bundle calls its handler from goroutines of its own, so that callers may hold a lock that the handler takes.
// Its methods are those of link.Endpoint, and ignore the node that they are given.
type Bundle struct {
	node    string
	handler Handler
	copiers int
	workers sync.WaitGroup

	// mu guards what follows. It is not held across a copy or a call of the handler.
	mu                              sync.Mutex
	hasMessages, hasChunks, hasCopy sync.Cond
	messages                        fifo.Queue[[]byte]
	sent, delivered                 uint64 // counts of messages
	chunks                          fifo.Queue[queued]
	sources, targets                map[stripe.Key][]byte
	copying                         []stripe.Key
	closed                          bool
}

// queued is a chunk that waits for a copier.
type queued struct {
	key stripe.Key
	// after is how many messages were sent before it was put.
	after uint64
}

// Start returns a running bundle.
func Start(node string, handler Handler) *Bundle {
	b := &Bundle{
		node: node, handler: handler, copiers: min(runtime.GOMAXPROCS(0), maxCopiers),
		sources: map[stripe.Key][]byte{}, targets: map[stripe.Key][]byte{},
	}
	b.hasMessages.L, b.hasChunks.L, b.hasCopy.L = &b.mu, &b.mu, &b.mu

	b.workers.Go(b.deliverMessages)
	for range b.copiers {
		b.workers.Go(b.copyChunks)
	}
	return b
}

// Close waits for the last call of the handler.
func (b *Bundle) Close() {
	b.mu.Lock()
	b.closed = true
	b.hasMessages.Broadcast()
	b.hasChunks.Broadcast()
	b.mu.Unlock()

	b.workers.Wait()
}

// Send queues a copy of msg, which needs no Flush.
func (b *Bundle) Send(_ string, msg []byte) {
	msg = bytes.Clone(msg)

	b.mu.Lock()
	defer b.mu.Unlock()
	b.messages.Push(msg)
	b.sent++
	b.hasMessages.Signal()
}

// Put lends a chunk for copying. That begins once the messages sent before it have been delivered,
// since one of them may be what makes the handler expect it.
func (b *Bundle) Put(_ string, c stripe.Chunk) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sources[c.Key] = c.Data
	b.chunks.Push(queued{key: c.Key, after: b.sent})
	b.wakeCopier()
}

// Expect lends memory for a chunk of exactly that length.
func (b *Bundle) Expect(_ string, key stripe.Key, memory []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.targets[key] = memory
}

// Recall takes back a chunk that was put.
func (b *Bundle) Recall(_ string, key stripe.Key) { b.takeBack(b.sources, key) }

// Revoke takes back memory that was lent to Expect.
func (b *Bundle) Revoke(_ string, key stripe.Key) { b.takeBack(b.targets, key) }

// Width returns how many chunks keep the copiers busy: one each, one being filled and one being drained.
func (b *Bundle) Width(string) int { return b.copiers + 2 }

// Window is Width in bytes.
func (b *Bundle) Window(node string, chunkSize int64) int64 { return int64(b.Width(node)) * chunkSize }

// Memory has no links to open, flush or watch, no round trip, and is never out of reach.

func (*Bundle) Open(string)                 {}
func (*Bundle) Flush(string)                {}
func (*Bundle) Watch(string, bool)          {}
func (*Bundle) InFlight(string) int64       { return 0 }
func (*Bundle) BandwidthDelay(string) int64 { return 0 }
func (*Bundle) Backlog(string) int          { return 0 }
func (*Bundle) Unreachable(string) error    { return nil }

func (b *Bundle) takeBack(from map[stripe.Key][]byte, key stripe.Key) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(from, key)
	for slices.Contains(b.copying, key) {
		b.hasCopy.Wait()
	}
}

func (b *Bundle) deliverMessages() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for !b.closed {
		if b.messages.Len() == 0 {
			b.hasMessages.Wait()
			continue
		}
		msg := b.messages.Pop()

		b.mu.Unlock()
		b.handler.Message(b.node, msg)
		b.mu.Lock()

		b.delivered++
		b.wakeCopier()
	}
}

func (b *Bundle) chunkReady() bool { return b.chunks.Len() > 0 && b.chunks.At(0).after <= b.delivered }

func (b *Bundle) wakeCopier() {
	if b.chunkReady() {
		b.hasChunks.Signal()
	}
}

func (b *Bundle) copyChunks() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for !b.closed {
		if !b.chunkReady() {
			b.hasChunks.Wait()
			continue
		}
		key := b.chunks.Pop().key
		b.wakeCopier()
		b.move(key)
	}
}

// move is called with mu held, and releases it for the copy and for the handler.
func (b *Bundle) move(key stripe.Key) {
	wanted := false
	length := len(b.sources[key])
	if length > 0 && b.targets[key] == nil {
		b.mu.Unlock()
		wanted = b.handler.Arriving(b.node, key, length)
		b.mu.Lock()
	}

	source, target := b.sources[key], b.targets[key]
	if source == nil {
		return // it has been recalled
	}
	delete(b.sources, key)
	delete(b.targets, key)
	b.copying = append(b.copying, key)

	b.mu.Unlock()
	defer b.mu.Lock()
	err := shm.Copy(target, source)
	b.finishCopy(key)

	switch {
	case err != nil: // The client is being dropped, which ends the flow.
	case target != nil:
		b.handler.Landed(b.node, key)
		b.handler.Sent(b.node, key)
	case wanted:
		b.handler.Refused(b.node, key)
	default:
		b.handler.Sent(b.node, key)
	}
}

func (b *Bundle) finishCopy(key stripe.Key) {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.Index(b.copying, key)
	b.copying = slices.Delete(b.copying, i, i+1)
	b.hasCopy.Broadcast()
}
