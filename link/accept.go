package link

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"

	"p2pd/internal/awake"
	"p2pd/internal/gate"
)

// ErrRestarted is the cause of a [Handler]'s Down when another incarnation of the peer has answered.
var ErrRestarted = errors.New("its daemon has restarted")

var errBundleGone = errors.New("it had given up on this node")

// whyGone explains that the peer, in the given incarnation, no longer has this bundle.
func (b *bundle) whyGone(incarnation uint64) error {
	if incarnation != b.theirIncarnation {
		return ErrRestarted
	}
	return errBundleGone
}

func (e *Endpoint) acceptTCP() {
	gate.AcceptAll(e.tcp, func(socket net.Conn) {
		tcp, err := newTCPConn(socket)
		if err != nil {
			return
		}
		c := newTLSConn(tcp, e.serverTLS(), tls.Server)
		e.welcome(c, socket.RemoteAddr(), func(context.Context) error { return c.handshake() })
	})
}

func (e *Endpoint) acceptQUIC() {
	for {
		accepted, err := e.quic.accept(e.ctx)
		if err != nil {
			return
		}
		c := &quicConn{conn: accepted, workers: &e.workers}
		e.welcome(c, accepted.RemoteAddr(), func(ctx context.Context) error { return c.open(accepted.AcceptStream(ctx)) })
	}
}

// welcome runs the handshake of an inbound connection in the background. establish makes c usable.
func (e *Endpoint) welcome(c conn, from net.Addr, establish func(context.Context) error) {
	leave := e.gate.Enter(c)
	e.workers.Go(func() {
		ctx, cancel := awake.WithTimeout(e.ctx, handshakeTimeout)
		defer cancel()
		disarm := context.AfterFunc(ctx, func() { c.Close() })
		err := establish(ctx)
		var b *bundle
		var reply hello
		if err == nil {
			b, reply, err = e.answer(c)
		}
		link := c
		if err == nil && b != nil {
			link = beginAccepted(c, reply)
		}
		evicted, late := leave(), !disarm()
		switch {
		case evicted:
			err = fmt.Errorf("it was the oldest of %d unfinished handshakes", maxHandshakes)
		case late:
			err = fmt.Errorf("no handshake within %v", handshakeTimeout)
		}
		if err != nil {
			e.refuse(from, err)
		}
		if err != nil || b == nil || link == nil {
			c.Close()
			return
		}
		b.peer.mu.Lock()
		defer b.peer.mu.Unlock()
		b.attach(link, reply, nil)
	})
}

// beginAccepted returns nil if the dialler no longer wants the link, which is no failed handshake.
func beginAccepted(c conn, agreed hello) conn {
	link, err := begin(c, agreed, false)
	if err != nil {
		return nil
	}
	return link
}

// refuse counts and reports a failed handshake, unless Close is the cause.
func (e *Endpoint) refuse(from net.Addr, cause error) {
	if e.ctx.Err() == nil {
		e.refused.Add(1)
		e.warnings.Warn("refused a link", "from", from.String(), "cause", explainTLS(cause))
	}
}

// answer reads a hello and replies. It returns no bundle if the link is not wanted.
func (e *Endpoint) answer(c conn) (*bundle, hello, error) {
	h, err := readHello(c)
	if err != nil && !errors.As(err, &versionError{}) {
		return nil, hello{}, err
	}
	b, reply := e.place(h)
	reply.plaintext = h.plaintext && e.config.Plaintext
	writeErr := writeFrame(c, reply.encode())
	if writeErr != nil {
		return nil, reply, writeErr
	}
	if b == nil {
		// Let the dialler close first: closing QUIC discards what has not been delivered.
		_, _ = c.Read(make([]byte, 1))
	}
	return b, reply, err
}

// place finds the bundle that a hello names, and replaces the one that it proves to be over.
func (e *Endpoint) place(h hello) (*bundle, hello) {
	reply := e.introduce()
	reply.peerNode, reply.peerBundle, reply.tag, reply.generation = h.node, h.bundle, h.tag, h.generation
	if h.peerNode != e.config.Node || h.node == e.config.Node {
		// A probe, which names no peer, must hear why links would be refused.
		reply.verdict = refused
		reply.reason = cmp.Or(e.whyClosed(), fmt.Sprintf("this address belongs to node %q", e.config.Node))
		return nil, reply
	}

	p := e.lockPeerInOrder(h.node)
	defer p.ordering.Unlock()
	reply.verdict, reply.reason = e.judge(p, h)
	if reply.verdict != welcome {
		p.mu.Unlock()
		return nil, reply
	}

	var superseded error
	if p.bundle != nil && p.bundle.theirs != 0 && p.bundle.theirs != h.bundle {
		superseded = p.bundle.whyGone(h.incarnation)
		p.bundle.end()
	}
	if len(h.addresses) > 0 {
		p.setAddresses(h.addresses)
	}
	b := e.bundleFor(p)
	b.theirs, b.theirIncarnation, reply.bundle = h.bundle, h.incarnation, b.id
	p.mu.Unlock()

	if superseded != nil {
		e.handler.Down(h.node, superseded)
	}
	return b, reply
}

// whyClosed says why this node takes no new link, or nothing if it does.
func (e *Endpoint) whyClosed() string {
	if e.ctx.Err() != nil {
		return "the daemon is stopping"
	}
	busy := e.config.admit()
	if busy != nil {
		return fmt.Sprintf("the daemon of node %q is %v", e.config.Node, busy)
	}
	return ""
}

// judge needs the peer's lock.
func (e *Endpoint) judge(p *peer, h hello) (verdict, string) {
	b, closed := p.bundle, e.whyClosed()
	gone := h.peerBundle != 0 && (b == nil || b.id != h.peerBundle)
	switch {
	case closed != "" && (!gone || e.ctx.Err() != nil):
		return refused, closed
	case h.tag > maxTag:
		return refused, fmt.Sprintf("tag %d is above the limit", h.tag)
	case gone && p.lastFailure.bundle == h.peerBundle:
		return unknown, p.lastFailure.cause
	case gone:
		return unknown, ""
	case b == nil:
		return welcome, ""
	case h.incarnation == b.theirIncarnation && h.bundle < b.theirs:
		return refused, fmt.Sprintf("a later bundle with node %q is open", h.node)
	// Another incarnation is believed only once this one is silent: it may be a second node with the same name.
	case h.incarnation != b.theirIncarnation && b.controlLink != nil && awake.Since(b.controlLink.heard) < silenceLimit:
		return refused, fmt.Sprintf("another live node is named %q", h.node)
	case b.roleOf(h.tag) == Incoming && b.incoming > 0 && e.incoming.Load() >= maxIncoming:
		return refused, "the node has reached its limit of incoming links"
	}
	return welcome, ""
}
