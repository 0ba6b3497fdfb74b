package flow

import (
	"slices"
	"sync"

	"p2pd/internal/wire"
)

// recentWriters is how far back FlushLater looks for a repeat. Flushing twice is harmless.
const recentWriters = 16

// Writer has queued frames: it is a peer's control link, or a client's socket.
type Writer interface {
	// Flush writes what it can without waiting, and leaves the rest to a goroutine.
	Flush()
}

// Owner is the lock of whatever owns some flows. Frames that are queued under it are written by Unlock,
// after the lock has been released. That spares a small message the wake-up of another goroutine.
type Owner struct {
	layer *Layer
	spare budget

	mu        sync.Mutex
	unflushed []Writer
	corks     int
	scratch   wire.Writer
}

// NewOwner returns an owner with no flows.
func (l *Layer) NewOwner() *Owner {
	return &Owner{layer: l, spare: budget{limit: l.limits.OwnerSpare, parent: &l.spare}}
}

// Lock takes the lock.
func (o *Owner) Lock() { o.mu.Lock() }

// Unlock releases the lock, and then writes what was queued.
func (o *Owner) Unlock() {
	if o.corks > 0 || len(o.unflushed) == 0 {
		o.mu.Unlock()
		return
	}
	var few [recentWriters]Writer
	writers := append(few[:0], o.unflushed...)
	clear(o.unflushed)
	o.unflushed = o.unflushed[:0]
	o.mu.Unlock()

	for _, w := range writers {
		w.Flush()
	}
}

// FlushLater has Unlock flush w. It needs the lock.
func (o *Owner) FlushLater(w Writer) {
	recent := o.unflushed[max(0, len(o.unflushed)-recentWriters):]
	if !slices.Contains(recent, w) {
		o.unflushed = append(o.unflushed, w)
	}
}

// Cork holds all writes back until Uncork, so that a burst of requests shares them. Neither is called with the lock.
// Nothing may wait in between.
func (o *Owner) Cork() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.corks++
}

// Uncork undoes one Cork.
func (o *Owner) Uncork() {
	o.Lock()
	defer o.Unlock()
	o.corks--
}

// Encode returns a body in a buffer that is valid until the next call. It needs the lock.
func Encode[M interface{ Append(wire.Writer) wire.Writer }](o *Owner, m M) []byte {
	body := m.Append(o.scratch[:0])
	if cap(body) <= keptScratch {
		o.scratch = body
	}
	return body
}

// Send sends a user's message that opens no flow. It keeps its order with all other frames to that node. It needs the lock.
func (o *Owner) Send(node string, user User, body []byte) {
	p := o.layer.lockPeer(node)
	defer p.mu.Unlock()
	p.send(frame{kind: kindMessage, user: user, body: body})
	o.FlushLater(p)
}

// tell sends a frame about an open flow.
func (o *Owner) tell(p *peer, f frame) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.send(f)
	o.FlushLater(p)
}
