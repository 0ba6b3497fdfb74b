package link

// Side connections: streams between two members that are no part of a bundle. Gossip uses them where it cannot dial for itself.

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"p2pd/internal/awake"
)

// ErrSelf means that an address leads to the endpoint that dialled it.
var ErrSelf = errors.New("the address is this node's own")

// side is a side connection, which stays within TLS.
type side struct {
	net.Conn
	socket *tcpConn
	node   string
}

func newSide(c conn, node string) side {
	secure, _ := c.(*tlsConn)
	secure.under.holding = false // a net.Conn has no Flush
	return side{secure.tls, secure.under.tcp, node}
}

// Close sends no close_notify, which could block.
func (s side) Close() error { return s.socket.Close() }

// Dial opens a side connection to a node, over any kind of path. The caller closes it.
func (e *Endpoint) Dial(ctx context.Context, node string) (net.Conn, error) {
	return e.dialSide(ctx, node, relayedTier)
}

// DialDirect is like Dial, but asks no other member for help.
func (e *Endpoint) DialDirect(ctx context.Context, node string) (net.Conn, error) {
	return e.dialSide(ctx, node, tunnelTier)
}

func (e *Endpoint) dialSide(ctx context.Context, node string, worst tier) (net.Conn, error) {
	ctx, cancel := e.untilClose(ctx)
	defer cancel()
	c, err := e.open(ctx, node, e.introduceFor(forSide), worst)
	if err != nil {
		return nil, err
	}
	return newSide(c, node), nil
}

// DialAddress opens a side connection to whichever member listens at an address, and says which that is.
// From then on the address is a path to that member, even if it is only a tunnel's end. It may be called before Start.
func (e *Endpoint) DialAddress(ctx context.Context, at netip.AddrPort) (_ net.Conn, node string, err error) {
	ctx, cancel := e.untilClose(ctx)
	defer cancel()
	c, reply, err := e.greet(ctx, routeTo(at, TCP), e.introduceFor(forSide))
	if err != nil {
		return nil, "", err
	}

	switch {
	case reply.node == e.config.Node && reply.incarnation == e.config.Incarnation:
		err = ErrSelf
	case reply.node == e.config.Node:
		err = fmt.Errorf("another live node is named %q", reply.node)
	case reply.verdict != welcome:
		err = refusalError(reply.reason)
	default:
		c, err = begin(c, reply, true)
	}
	if err != nil {
		c.Close()
		return nil, reply.node, err
	}
	e.noteJoined(reply, at)
	return newSide(c, reply.node), reply.node, nil
}

func (e *Endpoint) noteJoined(reply hello, at netip.AddrPort) {
	p := e.lockPeer(reply.node)
	defer p.mu.Unlock()
	if len(p.addresses) == 0 {
		p.setAddresses(reply.addresses)
	}
	if p.joinedAt != at {
		p.joinedAt = at
		p.resurvey()
	}
	e.keeper.noteJoined(reply.node)
}

// Accept returns the next side connection that a member has opened, and that member. It fails once the endpoint is closed.
func (e *Endpoint) Accept(ctx context.Context) (_ net.Conn, node string, err error) {
	select {
	case s := <-e.sides:
		return s, s.node, nil
	case <-ctx.Done():
		return nil, "", ctx.Err()
	case <-e.ctx.Done():
		return nil, "", net.ErrClosed
	}
}

// offerSide waits for Accept, in the gate so that only so many do.
func (e *Endpoint) offerSide(c *tlsConn, node string) {
	leave := e.gate.Enter(c)
	defer leave()
	ctx, cancel := awake.WithTimeout(e.ctx, handshakeTimeout)
	defer cancel()
	select {
	case e.sides <- newSide(c, node):
	case <-ctx.Done():
		c.Close()
	}
}

// untilClose returns a context that also ends with the endpoint. Close waits until it has been cancelled, so its holder may start workers.
func (e *Endpoint) untilClose(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	e.entering.RLock()
	defer e.entering.RUnlock()
	if e.ctx.Err() != nil {
		cancel(net.ErrClosed)
		return ctx, func() {}
	}

	e.workers.Add(1)
	disarm := context.AfterFunc(e.ctx, func() { cancel(net.ErrClosed) })
	return ctx, sync.OnceFunc(func() {
		disarm()
		cancel(nil)
		e.workers.Done()
	})
}
