package link

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"

	"p2pd/internal/awake"
	"p2pd/internal/gate"
	"p2pd/internal/stripe"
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
		switch evicted, late := leave(), !disarm(); {
		case evicted:
			err = fmt.Errorf("it was the oldest of %d unfinished handshakes", maxHandshakes)
		case late:
			err = fmt.Errorf("no handshake within %v", handshakeTimeout)
		}
		if err != nil {
			e.refuse(from, err)
		}
		if err != nil || b == nil {
			c.Close()
			return
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		b.attach(c, reply, nil)
	})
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
	if err := writeHello(c, reply); err != nil {
		return nil, reply, err
	}
	if b == nil {
		// Let the dialler close first: closing QUIC discards what has not been delivered.
		_, _ = c.Read(make([]byte, 1))
	}
	return b, reply, err
}

// place finds the bundle that a hello names, and replaces the one that it proves to be over.
func (e *Endpoint) place(h hello) (*bundle, hello) {
	e.deliver.Lock()
	defer e.deliver.Unlock()
	e.mu.Lock()
	reply := e.introduce()
	reply.peerNode, reply.peerBundle, reply.tag, reply.generation = h.node, h.bundle, h.tag, h.generation
	if reply.verdict, reply.reason = e.judge(h); reply.verdict != welcome {
		e.mu.Unlock()
		return nil, reply
	}
	p := e.peer(h.node)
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
	e.mu.Unlock()
	if superseded != nil {
		e.handler.Down(h.node, superseded)
	}
	return b, reply
}

// judge needs e.mu.
func (e *Endpoint) judge(h hello) (verdict, string) {
	var b *bundle
	var last failure
	if p := e.peers[h.node]; p != nil {
		b, last = p.bundle, p.lastFailure
	}
	gone := h.peerBundle != 0 && (b == nil || b.id != h.peerBundle)
	busy := e.config.admit()
	switch {
	case e.ctx.Err() != nil:
		return refused, "the daemon is stopping"
	case busy != nil && !gone: // a probe, which names no peer, must hear this too
		return refused, fmt.Sprintf("the daemon of node %q is %v", e.config.Node, busy)
	case h.peerNode != e.config.Node || h.node == e.config.Node:
		return refused, fmt.Sprintf("this address belongs to node %q", e.config.Node)
	case h.tag > 2*maxTags:
		return refused, fmt.Sprintf("tag %d is above the limit", h.tag)
	case gone && last.bundle == h.peerBundle:
		return unknown, last.cause
	case gone:
		return unknown, ""
	case b == nil:
		return welcome, ""
	case h.incarnation == b.theirIncarnation && h.bundle < b.theirs:
		return refused, fmt.Sprintf("a later bundle with node %q is open", h.node)
	// Another incarnation is believed only once this one is silent: it may be a second node with the same name.
	case h.incarnation != b.theirIncarnation && b.controlLink != nil && awake.Since(b.controlLink.heard) < silenceLimit:
		return refused, fmt.Sprintf("another live node is named %q", h.node)
	case h.tag != controlTag && b.incoming > 0 && e.incoming >= maxIncoming:
		return refused, "the node has reached its limit of incoming links"
	}
	return welcome, ""
}

// maxTags leaves a bundle room to open new links before it has closed those that they replace.
const maxTags = 2 * stripe.MaxLinks
