// Package gate bounds the connections that have not yet shown who they are.
package gate

import (
	"container/list"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// acceptPause keeps a listener that is out of descriptors from spinning.
const acceptPause = 50 * time.Millisecond

// Gate holds at most Limit connections. When it is full it closes the oldest,
// so that idle strangers cannot keep out a peer, whose handshake is quick.
type Gate struct {
	Limit int

	mu      sync.Mutex
	waiting list.List
}

type guest struct {
	io.Closer
	evicted bool // guarded by Gate.mu
}

// Enter counts c until leave is called, which may be done more than once. leave reports whether the gate has closed c.
func (g *Gate) Enter(c io.Closer) (leave func() (evicted bool)) {
	newest := &guest{Closer: c}
	g.mu.Lock()
	entry := g.waiting.PushBack(newest)
	var oldest *guest
	if g.waiting.Len() > g.Limit {
		oldest, _ = g.waiting.Remove(g.waiting.Front()).(*guest)
		oldest.evicted = true
	}
	g.mu.Unlock()
	if oldest != nil {
		oldest.Close()
	}
	return func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.waiting.Remove(entry)
		return newest.evicted
	}
}

// AcceptAll calls handle with each connection until the listener is closed.
func AcceptAll(listener net.Listener, handle func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			handle(conn)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(acceptPause)
		}
	}
}
